"""Graphs that break other tools, through every stage and every precision of the CPU backend."""

import numpy as np
import onnx
import pytest

import planforge
from planforge.errors import PlanforgeError
from planforge.losses import relative_error
from support import graphs
from support.projects import Project

X = graphs.normal(48, 64)
W = graphs.normal(64, 64, scale=0.125)
LOOSE = {"checks": {"relative": {"limit": 0.4}}}


def branches():
    text = """g (float[N,64] x, bool flag) => (float[N,64] y) {
        r = MatMul(x, w)
        picked = If(flag) <
            then_branch = a () => (float[N,64] t) { t = MatMul(r, w) },
            else_branch = b () => (float[N,64] e) { e = Neg(r) }>
        y = Loop(three, yes, picked) <
            body = c (int64 i, bool go, float[N,64] sum) => (bool more, float[N,64] next) {
                more = Identity(go)
                next = Add(sum, r)
            }>
    }"""
    return graphs.model(text, w=W, three=3, yes=True), {"x": X, "flag": np.arange(48) % 2 == 0}


def shared_weights():
    text = """g (float[N,64] x) => (float[N,64] y, float[N,64] h) {
        h = MatMul(x, w)
        g = Gemm<transB=1>(h, w)
        row = ReduceSum<keepdims=0>(w, zero)
        y = Add(g, row)
    }"""
    return graphs.model(text, w=W, zero=[0]), {"x": X}


def shape_tensor():
    text = """g (float[N,64] x, int64[2] s) => (float[A,B] y) {
        h = MatMul(x, w)
        y = Tile(h, s)
    }"""
    return graphs.model(text, w=W), {"x": X, "s": np.array([[1, 1 + i % 4] for i in range(48)])}


def scalars_and_integers():
    text = """g (int64[N] ids, bool[N,64] keep, float gain) => (float[N,64] y, int64[N] next) {
        x = Gather(table, ids)
        h = MatMul(x, w)
        scaled = Mul(h, gain)
        y = Where(keep, scaled, x)
        next = Add(ids, one)
    }"""
    data = {"ids": np.arange(48, dtype=np.int32), "keep": X > 0, "gain": np.float32(2)}
    return graphs.model(text, table=X, w=W, one=1), data


def data_dependent():
    text = """g (float[N,64] x) => (float[N,64] y, int64[2,K] where, int64[2,E] nowhere) {
        y = MatMul(x, w)
        large = Greater(x, two)
        where = NonZero(large)
        never = Greater(x, thousand)
        nowhere = NonZero(never)
    }"""
    return graphs.model(text, w=W, two=2.0, thousand=1000.0), {"x": X.round(1) + np.float32(0.05)}


def old_opset():
    text = """g (float[N,64] x, float[64,64] w) => (float[N,1,64] y) {
        h = MatMul(x, w)
        clipped = Clip<min=-1.0, max=2.0>(h)
        y = Unsqueeze<axes=[1]>(clipped)
    }"""
    model = graphs.model(text, opset=7, w=W)
    model.ir_version = 3
    return model, {"x": X}


def odd_names():
    text = """g (float[N,64] a, float[N,64] b, float[N,64] c, float[N,64] d, float[N,64] e)
    => (float[N,64] y) {
        w_scale = Sum(a, b, c, d, e)
        y = MatMul(w_scale, w)
    }"""
    names = dict(zip("abcde", ("in:0", "a/b", "past.0.key", "${file}", "x y"), strict=True))
    model = graphs.rename(graphs.model(text, w=W), names | {"y": "out:0"})
    for node in model.graph.node:
        node.name = ""
    return model, {name: graphs.normal(48, 64, seed=i) for i, name in enumerate(names.values())}


def fixed_batch():
    return graphs.mlp(batch=5, width=64), {"x": X[:, :16]}


def recurrent():
    text = """g (float[N,64] x) => (float[N,64] y) {
        steps = Reshape(x, shape)
        time_first = Transpose<perm=[1,0,2]>(steps)
        unused, last = GRU<hidden_size=8>(time_first, into, within)
        state = Squeeze(last, zero)
        repeated = Tile(state, eight)
        y = MatMul(repeated, w)
    }"""
    weights = {"into": W[None, :24, :32], "within": W[None, :24, :8], "w": W}
    return graphs.model(text, shape=[0, 2, 32], zero=[0], eight=[1, 8], **weights), {"x": X}


def sequence():
    text = """g (float[N,64] x) => (float[N,64] y) {
        parts = SplitToSequence<axis=1>(x)
        fewer = SequenceErase(parts)
        first = SequenceAt(parts, zero)
        more = SequenceInsert(fewer, first)
        joined = ConcatFromSequence<axis=1>(more)
        y = MatMul(joined, w)
    }"""
    return graphs.model(text, zero=0, w=W), {"x": X}


def first_feed(model, data):
    feed = {}
    for value in model.graph.input:
        if value.name in data:
            dims, array = value.type.tensor_type.shape.dim, np.asarray(data[value.name])
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            if array.ndim > len(dims):
                array = array[2]
            elif dims:
                array = array[: dims[0].dim_value or 3]
            feed[value.name] = np.asarray(array, dtype)
    return feed


CASES = (
    branches,
    shared_weights,
    shape_tensor,
    scalars_and_integers,
    data_dependent,
    old_opset,
    odd_names,
    fixed_batch,
    recurrent,
    sequence,
)


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        pytest.param(case, precision, marks=[pytest.mark.extended] * (row % 4 != column))
        for row, case in enumerate(CASES)
        for column, precision in enumerate(["fp32", "fp16", "int8", "int4"])
    ],
)
def test_a_release_matches_the_source(tmp_path, case, precision):
    model, data = case()
    project = Project(tmp_path, model, data, [f"precision={precision}"])
    if precision.startswith("int"):
        project.write("conf/gate/default.yaml", LOOSE)
    assert project.build().manifest["precision_share"][precision] > 0.3
    feed = first_feed(model, data)
    actual, expected = planforge.load(project.release).run(feed), graphs.run(model, feed)
    assert list(actual) == list(expected)
    for name, values in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (values.dtype, values.shape)
        tolerance = {"fp32": 1e-5, "fp16": 1e-2, "int8": 0.15, "int4": 0.3}[precision]
        assert relative_error(actual[name], values) <= tolerance


def test_a_shape_tensor_needs_a_range_of_values_and_is_never_random(tmp_path):
    model, data = shape_tensor()
    project = Project(tmp_path / "real", model, data)
    project.write("conf/profile/own.yaml", {"main": {"dims": {"N": 1}}})
    with pytest.raises(PlanforgeError, match=r"profile.main.values.s"):
        project.build()
    with pytest.raises(PlanforgeError, match="'s' decides a shape, so it cannot be random"):
        Project(tmp_path / "random", model, data=False)


def test_a_baked_in_batch_size_fails_at_export(tmp_path):
    text = "g (float[N,4] x) => (float[N,4] y) { flat = Reshape(x, shape)  y = Softmax(flat) }"
    project = Project(tmp_path, graphs.model(text, shape=[1, -1]), {"x": X[:, :4]})
    with pytest.raises(PlanforgeError, match=r"\[1, 12\] instead of.*traced as a constant"):
        project.build(["compose", "export"])


def test_narrow_input_types(tmp_path):
    model, data = scalars_and_integers()
    overrides = ["model.input_types.ids=int32", "model.input_types.gain=float16"]
    project = Project(tmp_path, model, data, overrides).build()
    assert [spec["dtype"] for spec in project.manifest["inputs"]] == ["int32", "bool", "float16"]
    feed = first_feed(model, data)
    actual = planforge.load(project.release).run(feed | {"gain": np.float16(2)})
    np.testing.assert_allclose(actual["y"], graphs.run(model, feed)["y"], atol=1e-5)


def test_an_input_that_is_an_output_too_keeps_its_name(tmp_path):
    text = "g (float[N,64] x) => (float[N,64] y, float[N,64] x) { y = MatMul(x, w) }"
    project = Project(tmp_path, graphs.model(text, w=W), {"x": X}).build()
    outputs = planforge.load(project.release).run({"x": X[:3]})
    assert list(outputs) == ["y", "x_out"]
    np.testing.assert_array_equal(outputs["x_out"], X[:3])

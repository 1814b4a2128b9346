"""FP16 graphs, run with rounding after every node."""

import numpy as np
import onnx
import pytest

from planforge.backends.protocol import Dialect, Refused
from support import graphs
from support.variants import Calibrated, run_exactly

LOWEST = np.finfo(np.float32).min


def half(tmp_path, model, data, dialect=None):
    calibrated = Calibrated(tmp_path, model, data)
    return calibrated.variant(*[dialect] * bool(dialect), precision="fp16")


def ops(folder):
    return [node.op_type for node in onnx.load(folder / "model.onnx").graph.node]


def test_inputs_and_outputs_keep_their_types_and_weights_halve(tmp_path):
    x = graphs.normal(20, 16)
    variant, folder = half(tmp_path, graphs.mlp(), {"x": x})
    model = onnx.load(folder / "model.onnx")
    assert variant.precision_share == {"fp16": 1.0}
    assert ops(folder).count("Cast") == 2
    assert {t.data_type for t in model.graph.initializer} == {onnx.TensorProto.FLOAT16}
    [y] = run_exactly(folder, {"x": x})
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, graphs.run(graphs.mlp(), {"x": x})["y"], atol=1e-2)


def test_an_attention_mask_does_not_become_nan(tmp_path):
    text = """g (float[N,4] s, float[N,4] k) => (float[N,4] y) {
        inverted = Sub(one, k)
        penalty = Mul(inverted, lowest)
        masked = Add(s, penalty)
        y = Softmax(masked)
    }"""
    keep = np.tile(np.float32([1, 1, 0, 0]), (12, 1))
    model = graphs.model(text, one=1.0, lowest=LOWEST)
    variant, folder = half(tmp_path, model, {"s": graphs.normal(12, 4), "k": keep})
    feed = {"s": np.float32([[1, 2, 3, 4], [-20] * 4]), "k": np.float32([[1, 1, 0, 0], [0] * 4])}
    [y] = run_exactly(folder, feed)
    np.testing.assert_allclose(y, [[0.269, 0.731, 0, 0], [0.25] * 4], atol=1e-3)
    assert not variant.kept_high


def test_a_huge_constant_that_is_no_mask_is_left_alone(tmp_path):
    text = "g (float[N,16] x) => (float[N,16] y) { h = MatMul(x, w)  y = Mul(h, big) }"
    model = graphs.model(text, w=np.eye(16), big=-1e9)
    variant, folder = half(tmp_path, model, {"x": graphs.normal(12, 16)})
    assert list(variant.kept_high) == ["y_node"]
    np.testing.assert_allclose(
        run_exactly(folder, {"x": np.ones((1, 16), "f")})[0], -1e9, rtol=1e-3
    )


@pytest.mark.parametrize("max_opset", [13, 17], ids=["spelt out", "fused"])
def test_layer_norm_neither_overflows_nor_divides_by_zero(tmp_path, max_opset):
    body = graphs.LAYER_NORM.format(x="h", y="y")
    text = f"g (float[N,4] x) => (float[N,4] y) {{ h = MatMul(x, w) {body} }}"
    model = graphs.model(text, opset=13, w=np.eye(4), two=2.0, epsilon=1e-12)
    # Calibration sees neither extreme.
    _, folder = half(tmp_path, model, {"x": graphs.normal(12, 4)}, Dialect(max_opset, ("fp16",)))
    assert ("LayerNormalization" in ops(folder)) == (max_opset == 17)
    feed = {"x": np.float32([[300, -300, 100, -100], [5, 5, 5, 5]])}
    # The fused op computes in FP32 on every runtime, though not in ONNX's reference.
    y = (
        graphs.run(folder / "model.onnx", feed)["y"]
        if max_opset == 17
        else run_exactly(folder, feed)[0]
    )
    np.testing.assert_allclose(y, [[1.342, -1.342, 0.447, -0.447], [0] * 4], atol=2e-3)


def test_calibrated_ranges_decide_what_stays_fp32(tmp_path):
    text = """g (float[N,16] x) => (float[N,16] y) {
        h = MatMul(x, w)
        grown = Exp(h)
        back = Log(grown)
        y = MatMul(back, w)
    }"""
    model = graphs.model(text, w=np.eye(16))
    for scale, kept in ((1, set()), (8, {"grown_node", "back_node"})):
        (tmp_path / str(scale)).mkdir()
        x = np.abs(graphs.normal(24, 16, scale=scale))
        variant, folder = half(tmp_path / str(scale), model, {"x": x})
        assert set(variant.kept_high) == kept
        np.testing.assert_allclose(run_exactly(folder, {"x": x})[0], x, rtol=2e-3, atol=2e-3)


def test_if_and_loop_bodies_get_consistent_types(tmp_path):
    text = """g (float[2] x, bool flag) => (float[2] y, float[2] z) {
        r = Relu(x)
        y = If(flag) <
            then_branch = a () => (float[2] scaled) { scaled = Mul(r, w) },
            else_branch = b () => (float[2] negated) { negated = Neg(r) }>
        z = Loop(three, yes, r) <body = step (int64 i, bool go, float[2] sum)
            => (bool again, float[2] more) { again = Identity(go)  more = Add(sum, x) }>
    }"""
    model = graphs.model(text, w=[2.0, 3.0], three=3, yes=True)
    data = {"x": graphs.normal(40, 2), "flag": np.arange(40) % 2 == 0}
    variant, folder = half(tmp_path, model, data)
    assert variant.precision_share == {"fp16": 1.0}
    for flag, expected in ((True, [2, 6]), (False, [-1, -2])):
        y, z = run_exactly(folder, {"x": np.float32([1, 2]), "flag": np.array(flag)})
        assert (y.tolist(), z.tolist()) == (expected, [4, 8])


def test_arithmetic_on_shapes_stays_exact(tmp_path):
    text = """g (float[N,L] x) => (float[N,L] y, int64[2] size) {
        y = Relu(x)
        shape = Shape(y)
        real = Cast<to=1>(shape)
        scaled = Mul(real, factor)
        size = Cast<to=7>(scaled)
    }"""
    _, folder = half(tmp_path, graphs.model(text, factor=3.0), {"x": graphs.normal(12, 4)})
    assert run_exactly(folder, {"x": np.ones((1, 2049), "f")})[1].tolist() == [3, 6147]


def test_a_graph_with_nothing_in_fp16_is_refused(tmp_path):
    model = graphs.model(
        "g (float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }", w=np.eye(16) * 1e6
    )
    with pytest.raises(Refused, match=r"(?s)none of the model's compute can run in fp16.*y_node"):
        half(tmp_path, model, {"x": graphs.normal(12, 16)})


def test_new_names_do_not_collide(tmp_path):
    model = graphs.rename(graphs.mlp(), {"w2": "w1/f16", "r": "h/f16", "b": "x/f16_output"})
    x = graphs.normal(12, 16)
    _, folder = half(tmp_path, model, {"x": x})
    np.testing.assert_allclose(
        run_exactly(folder, {"x": x})[0], graphs.run(model, {"x": x})["y"], atol=1e-2
    )

"""The rewrites that skip unread tokens, fuse GELU and fuse an integer product's bias."""

import onnx
import onnxruntime
import pytest

from planforge.losses import relative_error
from support import graphs
from support.graphs import WHOLE_NORM, token_classifier
from support.variants import CPU, TYPED, WEAKLY_TYPED, Calibrated

FEED = {"x": graphs.normal(40, 6, 64)}


def sliced(axis):
    parts = {"start": axis, "end": 99, "axis": axis}
    constants = " ".join(f"{name} = Constant<value_ints=[{n}]>()" for name, n in parts.items())
    return f"{constants} normed = Slice(summed, start, end, axis)"


def tokens_computed(folder):
    model = onnx.load(folder / "model.onnx")
    [[tensor]] = [node.output for node in model.graph.node if node.op_type == "Erf"]
    model.graph.output.add(name=tensor)
    return graphs.run(model, FEED)[tensor].shape[1]


@pytest.mark.parametrize("token", [0, -1])
@pytest.mark.parametrize(
    "norm",
    [WHOLE_NORM, "mean = ReduceMean<axes=[-1]>(summed) normed = Sub(summed, mean)", sliced(0)],
)
def test_only_the_token_that_is_read_is_computed(tmp_path, norm, token):
    model = Calibrated(tmp_path, token_classifier(norm, token), FEED)
    assert "one_token" in model.facts.traits
    for dialect in (CPU, TYPED, WEAKLY_TYPED):
        for precision in ("fp32", "fp16", "int8"):
            off, on = (
                model.variant(dialect, precision=precision, smoothing="0.5", one_token=value)[1]
                for value in ("off", "on")
            )
            assert (tokens_computed(off), tokens_computed(on)) == (6, 1)
            actual, expected = (graphs.run(f / "model.onnx", FEED)["y"] for f in (on, off))
            assert relative_error(actual, expected) < (1e-6 if precision == "fp32" else 5e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"token": 2},
        {"norm": sliced(1)},
        {"outputs": ", float[N,6,64] summed"},
        {"outputs": ", int64[3] size", "norm": f"{WHOLE_NORM} size = Shape(summed)"},
        {"norm": "normed = LayerNormalization<axis=1>(summed, positions)"},
        {"norm": "mean = ReduceMean<axes=[1]>(summed) normed = Sub(summed, mean)"},
        {"norm": "normed = Softmax<axis=1>(summed)"},
    ],
)
def test_tokens_that_something_reads_are_all_kept(tmp_path, changes):
    model = Calibrated(tmp_path, token_classifier(**changes), FEED)
    assert "one_token" not in model.facts.traits
    assert tokens_computed(model.variant(CPU, one_token="on")[1]) == 6


@pytest.mark.parametrize(
    ("knob", "op", "precision", "tolerance"),
    [
        ("fused_gelu", "Gelu", "fp32", 1e-6),
        ("fused_gelu", "Gelu", "fp16", 3e-3),
        ("gelu_approximation", "FastGelu", "fp32", 3e-4),
        ("gelu_approximation", "Tanh", "fp32", 3e-4),
        ("gelu_approximation", "Tanh", "fp16", 3e-3),
    ],
)
@pytest.mark.parametrize(
    "gelu",
    [
        graphs.HALF_FIRST,
        "doubled = Mul(wide, shifted)  active = Mul(doubled, half)",
        "halved = Mul(wide, half)  active = Mul(halved, shifted)",
    ],
)
def test_gelu_is_rewritten_in_any_order(tmp_path, gelu, knob, op, precision, tolerance):
    model = Calibrated(tmp_path, token_classifier(gelu=gelu), FEED)
    assert "fused_gelu" in model.facts.traits
    file = (
        model.variant(TYPED if op == "Tanh" else CPU, precision=precision, **{knob: "on"})[1]
        / "model.onnx"
    )
    assert {"Erf", op} & {node.op_type for node in onnx.load(file).graph.node} == {op}
    expected = graphs.run(token_classifier(), FEED)["y"]
    assert relative_error(graphs.run(file, FEED)["y"], expected) < tolerance


@pytest.mark.parametrize(
    "gelu",
    [
        "active = Mul(wide, shifted)",
        "halved = Mul(half, shifted)  active = Mul(product, halved)",
        "once = Mul(wide, shifted)  twice = Mul(once, wide)  active = Mul(twice, half)",
    ],
)
def test_what_only_resembles_gelu_is_left(tmp_path, gelu):
    model = Calibrated(tmp_path, token_classifier(gelu=gelu), FEED)
    assert "fused_gelu" not in model.facts.traits


@pytest.mark.parametrize(("dialect", "op"), [(CPU, "FastGelu"), (TYPED, "Tanh")])
def test_gelu_as_one_node_is_approximated_too(tmp_path, dialect, op):
    proto = graphs.model("g (float[N,6,64] x) => (float[N,6,64] y) { y = Gelu(x) }", opset=20)
    model = Calibrated(tmp_path, proto, FEED)
    file = model.variant(dialect, gelu_approximation="on")[1] / "model.onnx"
    assert {"Gelu", op} & {node.op_type for node in onnx.load(file).graph.node} == {op}
    assert 0 < relative_error(graphs.run(file, FEED)["y"], graphs.run(proto, FEED)["y"]) < 1e-3


def test_products_stay_integer_at_fixed_shapes_and_take_their_bias(tmp_path):
    model = Calibrated(tmp_path, token_classifier(), FEED)
    _, folder = model.variant(CPU, fixed_dims={"N": 40}, precision="int8", static_shapes="on")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    [actual] = onnxruntime.InferenceSession(folder / "model.onnx", options).run(None, FEED)
    nodes = onnx.load(tmp_path / "optimized.onnx").graph.node
    products = [
        (n.op_type, len(n.input)) for n in nodes if "MatMul" in n.op_type or "Gemm" in n.op_type
    ]
    assert products == [("MatMulIntegerToFloat", 7), ("MatMulIntegerToFloat", 6)]
    assert relative_error(actual, graphs.run(token_classifier(), FEED)["y"]) < 0.03


@pytest.mark.parametrize("centred", [True, False])
def test_a_mean_is_a_layer_norm_only_where_it_is_subtracted(tmp_path, centred):
    op = "Sub" if centred else "Add"
    norm = f"mean = ReduceMean<axes=[-1]>(summed) normed = {op}(summed, mean)"
    assert (
        "layer_norm" in Calibrated(tmp_path, token_classifier(norm), FEED).facts.traits
    ) == centred

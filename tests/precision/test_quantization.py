"""Calibration, and the Q/DQ forms for each backend."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from planforge.backends.protocol import Refused
from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from planforge.losses import relative_error
from planforge.precision.calibration import histogram
from planforge.precision.calibration.observing import observe
from planforge.precision.recipe import Recipe
from planforge.precision.sensitivity import group_errors
from planforge.precision.sensitivity.simulation import simulator
from support import graphs
from support.variants import CPU, TYPED, WEAKLY_TYPED, Calibrated, error_of, fused_ops, run_exactly

IMAGES = {"image": graphs.normal(48, 3, 16, 16)}


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    return Calibrated(tmp_path_factory.mktemp("cnn"), graphs.cnn(), IMAGES)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return Calibrated(tmp_path_factory.mktemp("encoder"), graphs.transformer(), graphs.tokens(80))


class Graph:
    def __init__(self, folder):
        graph = onnx.load(folder / "model.onnx").graph
        self.nodes = {node.name: node for node in graph.node}
        self.makers = {output: node for node in graph.node for output in node.output}
        self.constants = {t.name: numpy_helper.to_array(t) for t in graph.initializer}

    def feeders(self, name):
        return [self.makers[i].op_type if i in self.makers else "" for i in self.nodes[name].input]

    def scales(self):
        quantizers = (n for n in self.nodes.values() if n.op_type.endswith("uantizeLinear"))
        return [self.constants[node.input[1]] for node in quantizers if len(node.input) > 1]


@pytest.mark.parametrize(
    ("dialect", "scale_type"), [(TYPED, np.float16), (WEAKLY_TYPED, np.float32)]
)
def test_the_form_that_tensorrt_fuses(cnn, dialect, scale_type):
    assert "under 0.1%" in cnn.variant(dialect, precision="int8")[0].kept_high["scores_node"]
    variant, folder = cnn.variant(dialect, {"int8": ["scores_node"]}, precision="int8")
    graph, quantized = Graph(folder), "DequantizeLinear"
    assert (variant.precision_share, variant.reduced_precisions) == (
        {"int8": 1.0},
        ("fp16", "int8"),
    )
    assert graph.feeders("second_node") == [quantized, quantized, ""]  # the bias stays float
    assert graph.feeders("sum_node") == ["Conv", quantized]
    assert graph.feeders("mean_node") == [quantized]
    assert {scale.dtype.type for scale in graph.scales()} == {scale_type}
    for node in graph.nodes.values():
        if node.op_type == "QuantizeLinear":
            zero, weight = graph.constants[node.input[2]], graph.constants.get(node.input[0])
            assert (zero.dtype, zero.any()) == (np.int8, False)
            assert zero.shape == (() if weight is None else weight.shape[:1])
    feed = {"image": IMAGES["image"][:4]}
    actual = (
        run_exactly(folder, feed)[0]
        if dialect is TYPED
        else graphs.run(folder / "model.onnx", feed)["scores"]
    )
    assert relative_error(actual, graphs.run(graphs.cnn(), feed)["scores"]) < 0.03


def test_placement_is_a_knob(cnn):
    assert Graph(cnn.variant(precision="int8", placement="inputs")[1]).feeders("sum_node") == [
        "Conv",
        "MaxPool",
    ]


@pytest.mark.parametrize(
    ("dialect", "tail"),
    [
        (TYPED, "Flatten QuantizeLinear DequantizeLinear Gemm Cast"),
        (WEAKLY_TYPED, "QuantizeLinear DequantizeLinear Flatten Gemm"),
    ],
)
def test_a_pool_before_a_float_head_is_between_quantizers_on_request(cnn, dialect, tail):
    graph = Graph(cnn.variant(dialect, precision="int8", placement="pooled")[1])
    ops = " ".join(node.op_type for node in graph.nodes.values())
    assert ops.endswith(f"DequantizeLinear GlobalAveragePool {tail}")


def test_a_square_matmul_weight_is_scaled_along_its_outputs(tmp_path):
    weight = graphs.normal(16, 16) * np.logspace(-2, 1, 16, dtype=np.float32)
    model = graphs.model("g (float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }", w=weight)
    _, folder = Calibrated(tmp_path, model, {"x": graphs.normal(40, 16)}).variant(
        WEAKLY_TYPED, precision="int8"
    )
    scale = next(scale for scale in Graph(folder).scales() if scale.ndim)
    np.testing.assert_allclose(scale, np.abs(weight).max(0) / 127, rtol=1e-5)


def test_the_cpu_fuses_a_cnn_into_integer_kernels_that_cannot_saturate(cnn):
    _, folder = cnn.variant(CPU, {"int8": ["scores_node"]}, precision="int8")
    ops = fused_ops(folder)
    assert (ops.count("QLinearConv"), ops.count("QLinearAdd"), ops.count("QGemm")) == (3, 1, 1)
    assert not {"Conv", "Add", "Relu", "Gemm"} & set(ops)
    weights = [array for array in Graph(folder).constants.values() if array.dtype == np.int8]
    assert max(int(np.abs(array).max()) for array in weights) * 255 * 2 <= 32767
    assert error_of(folder, graphs.cnn(), IMAGES) < 0.04


@pytest.mark.parametrize("activations", ["static", "dynamic"])
@pytest.mark.parametrize("smoothing", ["off", "0.5"])
def test_the_cpu_fuses_a_transformer(encoder, activations, smoothing):
    variant, folder = encoder.variant(
        CPU, precision="int8", activations=activations, smoothing=smoothing
    )
    ops = fused_ops(folder)
    assert ops.count("MatMulIntegerToFloat") == 5
    assert 0.9 < variant.precision_share["int8"] < 1  # attention's own products stay float
    assert error_of(folder, graphs.transformer(), graphs.tokens(8)) < 0.05


def test_int4_is_stored_in_blocks_and_fused(encoder):
    variant, folder = encoder.variant(CPU, precision="int4")
    assert variant.precision_share["int4"] > 0.9
    assert fused_ops(folder).count("MatMulNBits") == 5
    assert 0.01 < error_of(folder, graphs.transformer(), graphs.tokens(8)) < 0.2


def test_dead_and_tiny_tensors_get_usable_scales(tmp_path):
    text = """g (float[N,16,2,2] x) => (float[N,16,2,2] y) {
        square = Mul(x, x)
        negative = Neg(square)
        dead = Relu(negative)
        tiny = Mul(x, small)
        a = Conv(dead, w)
        b = Conv(tiny, w)
        y = Add(a, b)
    }"""
    weight = graphs.normal(16, 16, 1, 1) * (np.arange(16) > 0).reshape(-1, 1, 1, 1)
    model = Calibrated(
        tmp_path, graphs.model(text, w=weight, small=3e-7), {"x": graphs.normal(20, 16, 2, 2)}
    )
    assert "dead" in model.statistics.dead_tensors
    for dialect in (TYPED, WEAKLY_TYPED, CPU):
        pins = {"int8": ["a_node"]}  # otherwise it is left out
        scales = Graph(model.variant(dialect, pins, precision="int8")[1]).scales()
        assert scales
        assert all(np.isfinite(scale).all() and (scale > 0).all() for scale in scales)


def statistics_of(model, batches, layout=None):
    samples = [Sample(feed, (Row(""),) * len(next(iter(feed.values())))) for feed in batches]
    return observe(model.export.graph, samples, layout or Layout(), for_scales=True)


def test_nan_in_an_inner_tensor_is_counted_and_left_out(tmp_path):
    text = """g (float[N,4] x, bool[N,4] keep) => (float[N,4] y) {
        inner = Add(x, junk)
        y = Where(keep, inner, x)
    }"""
    keep = np.tile([True, True, False, False], (12, 1))
    model = graphs.model(text, junk=[0, 0, np.nan, -np.inf])
    calibrated = Calibrated(tmp_path, model, {"x": graphs.normal(12, 4), "keep": keep})
    found = statistics_of(calibrated, [{"x": np.float32([[1, -2, 0, 0]]), "keep": keep[:1]}])
    assert (found.peaks["inner"], found.ignored) == (2, {"inner": 2})


def test_scales_depend_on_neither_batch_size_nor_order_nor_sign(tmp_path):
    model = graphs.model("g (float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }", w=np.eye(16))
    calibrated = Calibrated(tmp_path, model, {"x": graphs.normal(12, 16)})
    x = graphs.normal(6, 16) * np.logspace(0, 5, 6, dtype=np.float32)[:, None]
    written = set()
    for index, batches in enumerate([np.split(x, 6), np.split(x, 3), [x], np.split(x[::-1], 6)]):
        found = statistics_of(calibrated, [{"x": batch.copy()} for batch in batches])
        found.write(tmp_path / str(index))
        written.add(tuple(file.read_bytes() for file in sorted((tmp_path / str(index)).iterdir())))
    assert len(written) == 1
    negated = statistics_of(calibrated, [{"x": -x}])
    for method in histogram.METHODS:
        low, high = found.range("x", method, unsigned=False)
        assert negated.range("x", method, unsigned=False) == (-high, -low)


def test_padding_is_left_out_of_the_scales(encoder):
    short = graphs.tokens(8)
    padded = {name: np.pad(array, [(0, 0), (0, 30)]) for name, array in short.items()}
    one, other = (statistics_of(encoder, [feed], encoder.layout) for feed in (short, padded))
    assert one.histograms["embedded"].sum() == short["attention_mask"].sum() * 64
    np.testing.assert_array_equal(one.histograms["embedded"], other.histograms["embedded"])


def test_each_method_treats_an_outlier_in_its_own_way():
    counts = histogram.count(np.append(np.linspace(-1, 1, 99_999), 1000))
    found = {method: histogram.threshold(counts, 1000, method, 127) for method in histogram.METHODS}
    assert found["max"] == 1000
    assert found["percentile"] == pytest.approx(1, abs=0.02)
    assert found["entropy"] < 100
    bell = histogram.count(graphs.normal(100_000))
    assert 3 < histogram.threshold(bell, 4.6, "mse", 127) < 4.5


def int8_ladder(model):
    with simulator(model.rewriter(CPU), model.export.graph, "int8") as simulation:
        knobs = group_errors.best_knobs(simulation, model.samples, "int8", ())
        return group_errors.measure(simulation, model.samples, "int8", knobs)


@pytest.mark.parametrize("carries_answer", [False, True])
def test_the_method_is_chosen_by_output_error(tmp_path, carries_answer):
    text = "g (float[N,2048,16] x) => (float[N,2048,16] y) { y = MatMul(x, w) }"
    x = np.random.default_rng(0).uniform(-1, 1, (16, 2048, 16)).astype(np.float32)
    x[:, 0, 0] = 1000
    weight = np.eye(16)
    weight[0, 0] = carries_answer
    model = Calibrated(tmp_path, graphs.model(text, w=weight), {"x": x})
    ladder = int8_ladder(model)
    _, high = model.statistics.range("x", ladder.knobs["calibration"], unsigned=True)
    assert (high > 900) == carries_answer


def outlier_model():
    """One channel of the middle layer's input is 300 times as large as the others."""
    text = """g (float[N,L,32] x) => (float[N,L,32] y) {
        first = MatMul(x, w0)
        spiky = Mul(first, spike)
        second = MatMul(spiky, w1)
        third = MatMul(second, w2)
        y = MatMul(third, w3)
    }"""
    spike = np.where(np.arange(32) == 0, 300.0, 1.0)
    weights = {f"w{i}": graphs.normal(32, 32, seed=i, scale=0.2) for i in range(4)}
    return graphs.model(text, spike=spike, **weights | {"w1": weights["w1"] / spike[:, None]})


def test_smoothing_and_the_ladder_each_recover_an_outlier_layer(tmp_path):
    feed = {"x": graphs.normal(80, 4, 32)}
    model = Calibrated(tmp_path, outlier_model(), feed)
    plain, smoothed = (model.variant(CPU, precision="int8", smoothing=s)[1] for s in ("off", "0.5"))
    assert (
        error_of(smoothed, outlier_model(), feed)
        < 0.06
        < 0.3
        < error_of(plain, outlier_model(), feed)
    )
    ladder = int8_ladder(model)
    assert (list(ladder.high(0, "int8")), list(ladder.high(1, "int8"))) == ([], ["second_node"])
    assert sum(group.work for group in ladder.groups) == pytest.approx(1)


def test_a_detector_head_is_not_squeezed_under_one_scale(tmp_path):
    text = """g (float[N,16] x) => (float[N,32] y) {
        raw_boxes = MatMul(x, w)
        boxes = Mul(raw_boxes, size)
        raw_scores = MatMul(x, v)
        scores = Sigmoid(raw_scores)
        y = Concat<axis=1>(boxes, scores)
    }"""
    model = graphs.model(
        text, w=graphs.normal(16, 16), v=graphs.normal(16, 16, scale=0.2), size=640.0
    )
    feed = {"x": np.random.default_rng(0).uniform(-1, 1, (200, 16)).astype(np.float32)}
    calibrated = Calibrated(tmp_path, model, feed)
    for dialect in (CPU, WEAKLY_TYPED):
        actual = graphs.run(calibrated.variant(dialect, precision="int8")[1] / "model.onnx", feed)[
            "y"
        ]
        np.testing.assert_allclose(actual[:, 16:], graphs.run(model, feed)["y"][:, 16:], atol=0.01)


def test_products_inside_branches_and_loops_are_quantized(tmp_path):
    text = """g (float[N,16] x, bool flag) => (float[N,16] y, float[N,16] z) {
        y = If(flag) <
            then_branch = a () => (float[N,16] p) { r = Relu(x)  p = MatMul(r, w) },
            else_branch = b () => (float[N,16] q) { n = Neg(x)  q = MatMul(n, w) }>
        z = Loop(three, yes, x) <body = step (int64 i, bool go, float[N,16] h)
            => (bool again, float[N,16] next) {
                again = Identity(go)  t = Tanh(h)  next = MatMul(t, w) }>
    }"""
    model = graphs.model(text, w=graphs.normal(16, 16, scale=0.3), three=3, yes=True)
    x = np.random.default_rng(0).uniform(-1, 1, (200, 16)).astype(np.float32)
    calibrated = Calibrated(tmp_path, model, {"x": x, "flag": np.arange(200) % 2 == 0})
    for dialect in (WEAKLY_TYPED, CPU):
        variant, folder = calibrated.variant(dialect, precision="int8")
        assert variant.precision_share == {"int8": 1.0}
        for flag in (True, False):
            feed = {"x": x[:8], "flag": np.array(flag)}
            actual, expected = graphs.run(folder / "model.onnx", feed), graphs.run(model, feed)
            assert all(1e-4 < relative_error(actual[name], expected[name]) < 0.08 for name in "yz")


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_what_the_samples_leave_idle_is_not_lowered(tmp_path, precision):
    text = """g (float[N,64] x, float[N,64] extra, bool flag) => (float[N,64] y, float[N,64] z) {
        y = If(flag) <
            then_branch = a () => (float[N,64] p) { r = Mul(x, large)  p = MatMul(r, w) },
            else_branch = b () => (float[N,64] q) { q = MatMul(x, w) }>
        z = MatMul(extra, w)
    }"""
    model, x = graphs.model(text, w=graphs.normal(64, 64), large=1e5), graphs.normal(40, 64)
    calibrated = Calibrated(tmp_path, model, {"x": x, "extra": 0 * x, "flag": np.zeros(40, bool)})
    variant, folder = calibrated.variant(CPU, precision=precision)
    assert precision in variant.precision_share
    feed = {"x": x, "extra": 9 * x, "flag": np.array(True)}
    actual, expected = graphs.run(folder / "model.onnx", feed), graphs.run(model, feed)
    assert relative_error(actual["y"], expected["y"]) < 1e-5
    assert relative_error(actual["z"], expected["z"]) < 1e-3


def test_a_quantized_model_keeps_its_scales(tmp_path):
    text = """g (float[N,16] x) => (float[N,16] y) {
        xq = QuantizeLinear(x, xs, zero)
        xd = DequantizeLinear(xq, xs, zero)
        wq = QuantizeLinear(w, ws, zero)
        wd = DequantizeLinear(wq, ws, zero)
        h = MatMul(xd, wd)
        y = Tanh(h)
    }"""
    model = graphs.model(text, w=graphs.normal(16, 16), xs=2.0**-5, ws=2.0**-6, zero=np.int8(0))
    calibrated = Calibrated(tmp_path, model, {"x": graphs.normal(20, 16)})
    for dialect, precision in (
        (TYPED, "fp32"),
        (TYPED, "int8"),
        (TYPED, "fp16"),
        (WEAKLY_TYPED, "fp16"),
    ):
        variant, folder = calibrated.variant(dialect, precision=precision)
        assert variant.precision_share == {"int8": 1.0}
        assert sorted(map(float, Graph(folder).scales())) == [2.0**-6] * 2 + [2.0**-5] * 2
        assert Graph(folder).feeders("h_node") == ["DequantizeLinear"] * 2


def test_pins_by_name_pattern_and_op_type(cnn):
    pins = {"fp16": ["*t_node"], "fp32": ["op:Gemm", "stem_node"]}
    variant, folder = cnn.variant(pins=pins, precision="int8")
    assert set(variant.precision_share) == {"fp32", "fp16", "int8"}
    assert variant.kept_high["first_node"] == "fp16: precision.pin"
    assert (
        variant.kept_high["scores_node"] == variant.kept_high["stem_node"] == "fp32: precision.pin"
    )
    assert "DequantizeLinear" not in Graph(folder).feeders("first_node")
    for precision in ("fp16", "int8"):
        with pytest.raises(Refused, match=f"none of the model's compute can run in {precision}"):
            cnn.variant(pins={"fp32": ["*"]}, precision=precision)


@pytest.mark.parametrize(("precision", "finite"), [("fp16", False), ("bf16", True)])
def test_simulation_rounds_after_every_node(tmp_path, precision, finite):
    text = "g (float[N,2] x) => (float[N,2] y) { big = Mul(x, x)  y = Sqrt(big) }"
    model = Calibrated(tmp_path, graphs.model(text), {"x": graphs.normal(20, 2)})
    with (
        simulator(model.rewriter(), model.export.graph, precision) as simulation,
        simulation.load(Recipe(precision)) as simulated,
    ):
        [[large, small]] = simulated.run({"x": np.float32([[300, 1.003]])}, "")["y"]
    assert np.isfinite(large) == finite
    assert small == (1.0 if precision == "bf16" else np.float16(1.003))

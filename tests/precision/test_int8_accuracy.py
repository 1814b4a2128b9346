"""The steps that make INT8 more accurate at no cost in speed."""

from dataclasses import replace

import numpy as np
import pytest

from planforge.losses import relative_error
from support import graphs
from support.projects import Project
from support.variants import CPU, WEAKLY_TYPED, Calibrated

dialects = pytest.mark.parametrize("dialect", [CPU, WEAKLY_TYPED], ids=["cpu", "tensorrt"])


def error_of(calibrated, model, x, dialect, **knobs):
    folder = calibrated.variant(dialect, precision="int8", **knobs)[1]
    return relative_error(*(graphs.run(m, {"x": x})["y"] for m in (folder / "model.onnx", model)))


@dialects
def test_rounding_errors_of_weights_cancel_on_inputs_that_move_together(tmp_path, dialect):
    weights = graphs.normal(32, 32)
    weights[0] = 40  # a coarse grid, so that the weights' error outweighs the activations'
    model = graphs.model("g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=weights)
    x = graphs.normal(600, 3) @ graphs.normal(3, 32)
    x[:, 0] = 0
    calibrated = Calibrated(tmp_path, model, {"x": x})
    guided = error_of(calibrated, model, x, dialect)
    calibrated.statistics = replace(calibrated.statistics, moments={})
    assert guided < error_of(calibrated, model, x, dialect) / 2


@dialects
def test_smoothing_evens_out_channels_between_convolutions_with_no_new_node(tmp_path, dialect):
    text = """g (float[N,16,6,6] x) => (float[N,16,6,6] y) {
        a = Conv(x, w0, bias)
        r = Relu(a)
        b = Conv<group=16, pads=[1,1,1,1]>(r, depthwise)
        sum = Add(b, r)
        c = Conv(sum, w1)
        y = Tanh(c)
    }"""
    sizes = np.geomspace(0.1, 8, 16, dtype=np.float32)
    model = graphs.model(
        text,
        w0=graphs.normal(16, 16, 1, 1, scale=0.25) * sizes.reshape(-1, 1, 1, 1),
        bias=sizes / 10,
        depthwise=graphs.normal(16, 1, 3, 3, scale=0.2),
        w1=graphs.normal(16, 16, 1, 1, seed=1, scale=0.1) / sizes.reshape(1, -1, 1, 1),
    )
    x = graphs.normal(200, 16, 6, 6)
    calibrated = Calibrated(tmp_path, model, {"x": x})
    plain, smooth = (error_of(calibrated, model, x, dialect, smoothing=s) for s in ("off", "0.5"))
    assert smooth < plain / 3
    variants = (calibrated.variant(dialect, precision="int8", smoothing=s) for s in ("off", "0.5"))
    assert len({len(variant.node_names) for variant, _ in variants}) == 1


def test_the_strongest_smoothing_can_be_asked_for_on_convolutions(tmp_path):
    settings = ["precision=int8", "space.knobs.smoothing=0.75"]
    settings.append("gate.checks={relative: {limit: 0.3}}")
    built = Project(tmp_path, graphs.cnn(), {"image": graphs.normal(80, 3, 16, 16)}, settings)
    assert built.build().manifest["route"]["smoothing"] == "0.75"

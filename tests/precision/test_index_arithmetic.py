"""Positions and coordinates keep their digits, though calibration saw only small ones."""

import numpy as np
import onnx_ir as ir
import pytest

from planforge.losses import relative_error
from planforge.precision.halves import index_arithmetic
from support import graphs
from support.variants import Calibrated, run_exactly

WEIGHTS = {"w": graphs.normal(32, 32, scale=0.2), "rates": np.geomspace(1, 1e-3, 32)[None]}


def model(body, kind="int64"):
    text = f"g (float[N,32] x, {kind}[N,1] p) => (float[N,32] y) {{ h = MatMul(x, w)  {body} }}"
    return graphs.model(text, **WEIGHTS, half=0.5, grid_shape=[1, -1, 16, 2], axis=0)


ROTARY = "f = Cast<to=1>(p)  a = MatMul(f, rates)  c = Cos(a)  y = Mul(h, c)"


@pytest.mark.parametrize(
    ("body", "kind", "kept"),
    [
        (ROTARY, "int64", "f a c"),
        ("a = Div(p, rates)  c = Sin(a)  y = Mul(h, c)", "float", "a c"),
        ("f = Cast<to=1>(p)  a = Mul(f, h)  c = Sin(a)  y = Relu(c)", "int64", "f a c"),
        ("a = CumSum(h, axis)  c = Sin(a)  y = Relu(c)", "int64", "a c"),
        ("a = Mul(h, half)  c = Sin(a)  y = Add(h, c)", "int64", ""),
        ("f = Cast<to=1>(p)  a = Log(f)  i = Cast<to=7>(a)  y = Gather(h, i)", "int64", "f a"),
        (
            "a = Add(h, p)  g = Reshape(a, grid_shape)  m = Reshape(x, grid_shape)  "
            "y = GridSample(m, g)",
            "float",
            "a g y",
        ),
    ],
    ids=["rotary", "float", "learnt rates", "phase", "activation", "buckets", "grid"],
)
def test_what_stays_in_fp32(body, kind, kept):
    graph = ir.from_proto(model(body, kind))
    for node in graph.graph:
        to = node.attributes.get_int("to", 1)
        node.outputs[0].dtype = ir.DataType(to)
    assert [node.outputs[0].name for node in index_arithmetic.find(graph)] == kept.split()


def test_angles_are_right_far_past_the_samples(tmp_path):
    data = {"x": graphs.normal(40, 32), "p": np.arange(40)[:, None]}
    calibrated = Calibrated(tmp_path, model(ROTARY), data)
    feed = data | {"p": data["p"] * 101 + 3001}
    expected = graphs.run(model(ROTARY), feed)["y"]
    for precision, limit in (("fp16", 0.002), ("bf16", 0.02), ("int8", 0.05)):
        [actual] = run_exactly(calibrated.variant(precision=precision)[1], feed)
        assert relative_error(actual, expected) < limit

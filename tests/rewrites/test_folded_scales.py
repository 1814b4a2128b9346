import numpy as np
import onnx_ir as ir
import pytest

from planforge.rewrites.convolution.fold_scales import FoldScales
from planforge.rewrites.fold_layer_scales import FoldLayerScales
from support import graphs

WEIGHTS = {
    "w": graphs.normal(4, 4),
    "kernel": graphs.normal(4, 4, 1),
    "bias": graphs.normal(4, seed=1),
    "gains": graphs.normal(4, seed=2),
    "column": graphs.normal(4, 1, seed=3),
    "half": 0.5,
}


def ops_after(kind, body):
    proto = graphs.model(f"g (float[N,4,4] x, bool go) => (float[N,4,4] y) {{ {body} }}", **WEIGHTS)
    model, feed = kind()(ir.from_proto(proto)).model, {"x": graphs.normal(2, 4, 4)}
    feed["go"] = np.array(True)
    found, expected = (graphs.run(one, feed)["y"] for one in (ir.to_proto(model), proto))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    return " ".join(node.op_type for node in model.graph.all_nodes())


@pytest.mark.parametrize(
    ("after", "left"),
    [
        ("b = Add(bias, p)  s = Mul(b, gains)  y = Add(s, x)", "MatMul Add Add"),
        ("y = Mul(gains, p)", "MatMul"),
        ("b = Add(p, bias)  y = Mul(b, half)", "MatMul Add Mul"),
        ("y = Mul(p, column)", "MatMul Mul"),
        ("s = Mul(p, gains)  y = Add(s, p)", "MatMul Mul Add"),
    ],
)
def test_only_a_scale_of_each_channel_goes_into_a_product(after, left):
    assert ops_after(FoldLayerScales, f"p = MatMul(x, w)  {after}") == left


@pytest.mark.parametrize(
    ("kind", "first", "scale"),
    [(FoldLayerScales, "MatMul(x, w)", "gains"), (FoldScales, "Conv(x, kernel)", "column")],
)
def test_a_scale_within_a_branch_stays_there(kind, first, scale):
    body = f"""p = {first}  y = If(go) <
        then_branch = yes () => (float[N,4,4] a) {{ a = Mul(p, {scale}) }},
        else_branch = no () => (float[N,4,4] b) {{ b = Neg(x) }}>"""
    assert "Mul" in ops_after(kind, body).split()

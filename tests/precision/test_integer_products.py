"""On the CPU, a quantized product runs in integers, whatever reads its result."""

import pytest

from planforge.precision.quantization import integer_products
from support import graphs
from support.variants import CPU, Calibrated, error_of, fused_ops

PRODUCTS = {
    "matmul": "a = MatMul(x, w)",
    "matmul and bias": "p = MatMul(x, w)  a = Add(b, p)",
    "gemm": "a = Gemm<transB=1>(x, w, b)",
    "gemm without a bias": "a = Gemm(x, w)",
}
READERS = {
    "relu": "h = Relu(a)  y = MatMul(h, v)",
    "clip": "h = Clip(a, low, high)  y = MatMul(h, v)",
    "skip connection": "u = MatMul(a, v)  y = Add(u, a)",
}


@pytest.mark.parametrize("readers", READERS)
@pytest.mark.parametrize("product", PRODUCTS)
def test_no_product_is_left_in_floats(tmp_path, monkeypatch, product, readers):
    text = f"g (float[N,32] x) => (float[N,48] y) {{ {PRODUCTS[product]}  {READERS[readers]} }}"
    w = graphs.normal(48, 32) if "transB" in text else graphs.normal(32, 48)
    others = {"v": graphs.normal(48, 48), "b": graphs.normal(48, scale=5), "low": 0.0, "high": 9.0}
    proto, feed = graphs.model(text, w=w, **others), {"x": graphs.normal(200, 32)}
    model = Calibrated(tmp_path, proto, feed)
    for knobs in ({}, {"smoothing": "0.5"}, {"activations": "dynamic"}):
        folder = model.variant(CPU, precision="int8", **knobs)[1]
        ops = fused_ops(folder)
        assert sum(map(ops.count, ("MatMulIntegerToFloat", "QGemm", "QLinearMatMul"))) == 2, knobs
        with monkeypatch.context() as patch:
            patch.setattr(integer_products, "fuse", lambda model: None)
            unfused = model.variant(CPU, precision="int8", **knobs)[1] / "model.onnx"
        assert error_of(folder, unfused, feed) < 0.002

"""Valid ONNX files that say unusual things of themselves."""

import numpy as np
import onnx_ir as ir
import pytest

from planforge.errors import ConfigError, PlanforgeError
from planforge.graph import cleanup, files, queries
from planforge.losses import relative_error
from support import graphs
from support.variants import CPU, TYPED, Calibrated, exported

W = graphs.normal(32, 32, scale=0.2)


@pytest.mark.parametrize("declared", ["N,3,H,W", "1,3,H,W", "N,3,64,64", "N,H"])
def test_wrong_labels_on_an_output_are_dropped(tmp_path, declared):
    text = f"g (float[N,12,H,W] x) => (float[{declared}] y) {{ y = DepthToSpace<blocksize=2>(x) }}"
    [output] = exported(tmp_path, graphs.model(text)).facts().signature.outputs
    assert output.admits((5, 3, 6, 8)) and not {"H", "W"} & set(output.dims)


@pytest.mark.parametrize("declared", ["N,4", "1,4"])
def test_a_batch_that_is_flattened_into_one_row_is_refused(tmp_path, declared):
    text = f"g (float[N,4] x) => (float[{declared}] y) {{ y = Reshape(x, shape) }}"
    with pytest.raises(PlanforgeError, match=r"\[1, 12\] instead of.*traced as a constant"):
        exported(tmp_path, graphs.model(text, shape=[1, -1]))


def test_checking_the_labels_leaves_a_scans_batch_dynamic(tmp_path):
    text = """g (float[N,32] start, float[N,4,32] x) => (float[N,32] y) {
        y = Scan<num_scan_inputs=1, scan_input_axes=[1], body = step (float[N,32] a, float[N,32] b)
            => (float[N,32] sum) { h = MatMul(a, w)  sum = Add(h, b) }>(start, x)
    }"""
    model, feed = graphs.model(text, w=W), {"start": W[:5], "x": graphs.normal(5, 4, 32)}
    actual = graphs.run(exported(tmp_path, model).graph / "model.onnx", feed)["y"]
    np.testing.assert_allclose(actual, graphs.run(model, feed)["y"], atol=1e-5)


def test_folding_that_changes_the_outputs_is_left_out(tmp_path, monkeypatch):
    def zero_the_bias(model):
        model.graph.initializers["bias"].const_value = ir.tensor(np.zeros(32, np.float32))

    monkeypatch.setattr(cleanup, "fold_constants", zero_the_bias)
    file, feed = exported(tmp_path, graphs.mlp()).graph / "model.onnx", {"x": graphs.normal(2, 16)}
    np.testing.assert_array_equal(graphs.run(file, feed)["y"], graphs.run(graphs.mlp(), feed)["y"])


def test_an_input_with_a_default_is_frozen_unless_it_is_overridden(tmp_path):
    text = """g (float[N,32] x, float[32,32] w, float heat) => (float[N,32] y) {
        h = MatMul(x, w)
        y = Div(h, heat)
    }"""
    model, feed = graphs.model(text, w=W, heat=1.0), {"x": W, "heat": np.array(4, np.float32)}
    facts = exported(tmp_path, model).facts()
    assert (len(facts.signature.inputs), facts.frozen_inputs) == (1, ("w", "heat"))
    export = exported(tmp_path, model, overridden_inputs=["heat"])
    assert export.facts().frozen_inputs == ("w",)
    actual = graphs.run(export.graph / "model.onnx", feed)["y"]
    np.testing.assert_allclose(actual, W @ W / 4, atol=1e-6)
    with pytest.raises(ConfigError, match="did you mean heat"):
        exported(tmp_path, model, overridden_inputs=["heta"])


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_model_that_is_stored_in_fp16_takes_any_precision(tmp_path, precision):
    text = """g (float16[N,32] x) => (float16[N,32] y, float16[N,32] h) {
        h = MatMul(x, w)
        shape = Shape(h)
        ones = ConstantOfShape<value=float16[1] {15360}>(shape)
        shifted = Add(h, ones)
        y = MatMul(shifted, w)
    }"""
    proto, x = graphs.model(text, w=W.astype("f2")), graphs.normal(48, 32).astype("f2")
    variant, folder = Calibrated(tmp_path, proto, {"x": x}).variant(CPU, precision=precision)
    assert variant.precision_share == {precision: 1}
    actual = graphs.run(folder / "model.onnx", {"x": x})
    for name, expected in graphs.run(proto, {"x": x}).items():
        assert actual[name].dtype == np.float16
        error = relative_error(actual[name].astype(float), expected.astype(float))
        assert error < (0.1 if precision == "int8" else 0.002)


def test_products_after_an_op_of_another_domain(tmp_path):
    text = """g (float[N,8,32] x) => (float[N,8,32] y) {
        t = com.microsoft.Attention<num_heads=4>(x, qkv, bias)
        h = MatMul(t, w)
        y = MatMul(h, w)
    }"""
    proto = graphs.model(text, qkv=np.tile(W, 3), bias=graphs.normal(96), w=W)
    proto.opset_import.add(domain="com.microsoft", version=1)
    model = Calibrated(tmp_path, proto, {"x": graphs.normal(24, 8, 32)})
    for dialect, precision in ((CPU, "fp16"), (CPU, "int8"), (TYPED, "int8")):
        variant, _ = model.variant(dialect, precision=precision)
        assert variant.precision_share == pytest.approx({"fp32": 0.6, precision: 0.4})
    assert queries.is_fp32(files.load(model.export.graph).graph[0].outputs[0])

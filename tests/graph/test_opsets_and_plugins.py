from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from polygraphy.comparator import IterationResult, RunResults
from polygraphy.json import save_json

from planforge.backends.protocol import Refused
from planforge.data.prepare import prepare
from planforge.data.sets.sample_set import SampleSet
from planforge.data.settings import DataSettings
from planforge.errors import PlanforgeError
from planforge.graph import cleanup, opset
from planforge.graph.metadata import Export
from planforge.precision.apply import Rewriter
from planforge.precision.calibration.calibrate import run_calibration
from planforge.precision.settings import PrecisionSettings
from planforge.sources.export import export
from planforge.sources.settings import ModelSettings
from planforge.variants.writer import VariantWriter
from support import graphs
from support.variants import TYPED, WEAKLY_TYPED

X = graphs.normal(24, 16)


def converted(proto, target):
    model = ir.from_proto(proto)
    cleanup.normalize(model)
    result = ir.to_proto(opset.convert(model, target, target))
    onnx.checker.check_model(result, full_check=True)
    assert {entry.domain: entry.version for entry in result.opset_import} == {"": target}
    return result


@pytest.mark.parametrize(
    ("source", "target", "body"),
    [
        (9, 19, "c = Clip<min=0.0, max=1.0>(x)  y = ReduceSum<axes=[1]>(c)"),
        (11, 17, "y = Softmax<axis=1>(x)"),
        (18, 17, "y = ReduceMean(x, axes)"),
        (18, 17, "a, b = Split<axis=1, num_outputs=2>(x)  y = Mul(a, b)"),
        (18, 17, "a, b = Split<axis=0, num_outputs=2>(x)  y = Concat<axis=0>(b, a)"),
        (22, 17, "y = Mish(x)"),
        (
            23,
            17,
            'a,"","",s = Attention<q_num_heads=1, kv_num_heads=1>(x, x, x)  y = Squeeze(s, axes)',
        ),
        (20, 17, 'g = Gelu(x)  y = Gelu<approximate="tanh">(g)'),
        (21, 17, "y = GroupNormalization<num_groups=2>(x, gain, gain)"),
        (23, 17, "y = RMSNormalization(x, gain)"),
        (23, 17, "y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)"),
    ],
)
def test_conversion_keeps_the_outputs(source, target, body):
    text = f"g (float[N,4,4] x) => (float[N,A,B] y) {{ {body} }}"
    proto, feed = (
        graphs.model(text, source, axes=[1], gain=graphs.normal(4)),
        {"x": graphs.normal(3, 4, 4)},
    )
    expected = graphs.run(proto, feed)["y"]
    np.testing.assert_allclose(graphs.run(converted(proto, target), feed)["y"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("y = ReduceMax(x, axes)", "not constant"),
        ('y = Pad<mode="wrap">(x, pads)', "mode to wrap"),
        ("b = Cast<to=9>(x)  m = ReduceMax(b)  y = Cast<to=1>(m)", r"tensor\(bool\)"),
    ],
)
def test_what_an_old_opset_cannot_say_is_refused_by_name(body, why):
    text = f"g (float[N,4] x, int64[1] axes) => (float[A,B] y) {{ {body} }}"
    with pytest.raises(Refused, match=rf"'._node' \((ReduceMax|Pad)\).*opset 17.*{why}"):
        converted(graphs.model(text, 20, pads=[0, 1, 0, 1]), 17)


def with_middle(op):
    text = f"""g (float[N,16] x) => (float[N,16] y) {{
        h = MatMul(x, w)
        middle = {op}(h)
        y = MatMul(middle, w)
    }}"""
    return graphs.model(text, 13, w=graphs.normal(16, 16))


@pytest.mark.parametrize("reference", ["twin", "npz", "polygraphy"])
@pytest.mark.parametrize("plugin", ["acme.Rectify", "Rectify_TRT"])
def test_a_model_with_plugin_ops(tmp_path, plugin, reference):
    onnx.save(with_middle(plugin), tmp_path / "model.onnx")
    onnx.save(with_middle("Relu"), tmp_path / "twin.onnx")
    y = graphs.run(with_middle("Relu"), {"x": X})["y"]
    np.savez(tmp_path / "data.npz", x=X, **({"y": y} if reference == "npz" else {}))
    data = DataSettings("data.npz")
    if reference == "polygraphy":
        data = DataSettings("inputs.json", outputs="outputs.json")
        save_json([{"x": row[None]} for row in X], str(tmp_path / data.path))
        results = [("trt", [IterationResult({"y": row[None]}) for row in y])]
        RunResults(results).save(str(tmp_path / data.outputs))
    exported, twin = Export(tmp_path / "export"), "twin.onnx" if reference == "twin" else None
    export(ModelSettings(path="model.onnx", twin=twin), tmp_path.joinpath, exported)
    prepare(data, tmp_path.joinpath, exported, tmp_path)
    for sample in SampleSet(tmp_path / "acceptance").samples:
        expected = graphs.run(with_middle("Relu"), sample.feed)["y"]
        np.testing.assert_allclose(sample.expected["y"], expected, atol=1e-4)
    for dialect in (TYPED, WEAKLY_TYPED):
        samples = SampleSet(tmp_path / "calibration")
        found = run_calibration(exported, samples, PrecisionSettings(), dialect, print)
        assert ("int8" in found.ladders) == (reference == "twin")
        writer = VariantWriter(exported, Rewriter(found.statistics, dialect, {}), found.ladders)
        for precision in {"fp16", "int8"} & set(found.ladders):
            folder = tmp_path / f"{precision}{dialect.max_opset}"
            assert writer({"precision": precision}, folder).precision_share[precision] > 0.9
            nodes = {node.name: node for node in ir.load(folder / "model.onnx").graph}
            node = nodes["middle_node"]
            assert f"{node.domain}.{node.op_type}".lstrip(".") == plugin
            assert node.inputs[0].dtype == ir.DataType.FLOAT


def test_plugin_ops_without_a_reference_say_what_to_give(tmp_path):
    onnx.save(with_middle("acme.Rectify"), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=X)
    exported = Export(tmp_path / "export")
    export(ModelSettings(path=str(tmp_path / "model.onnx")), Path, exported)
    with pytest.raises(PlanforgeError, match=r"model.twin, or save each output"):
        prepare(DataSettings("data.npz"), tmp_path.joinpath, exported, tmp_path)


def test_a_part_of_a_shape_is_spelt_out_for_the_oldest_tensorrt():
    text = "g (float[N,4,2] x) => (int64[2] y) { y = Shape<start=0, end=-1>(x) }"
    proto = converted(graphs.model(text), 17)
    assert not any(node.attribute for node in proto.graph.node)
    assert graphs.run(proto, {"x": graphs.normal(3, 4, 2)})["y"].tolist() == [3, 4]

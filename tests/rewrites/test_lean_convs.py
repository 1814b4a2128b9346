"""The rewrites for convolutional networks on ONNX Runtime's CUDA provider."""

import onnx
import pytest

from planforge.losses import relative_error
from support import graphs
from support.graphs import exported_cnn
from support.variants import Calibrated

FEED = {"image": graphs.normal(24, 3, 16, 16)}


def rewritten(folder, proto, precision="fp32"):
    file = Calibrated(folder, proto, FEED).variant(precision=precision, lean_convs="on")[1]
    file /= "model.onnx"
    for feed in (FEED, {"image": FEED["image"][:1]}):
        actual = graphs.run(file, feed)
        for name, expected in graphs.run(proto, feed).items():
            assert actual[name].shape == expected.shape
            assert relative_error(actual[name], expected) < (1e-6 if precision == "fp32" else 3e-3)
    return [node.op_type for node in onnx.load(file).graph.node if node.op_type != "Cast"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_stem_pools_first_and_no_shape_is_computed(tmp_path, precision):
    ops = rewritten(tmp_path, exported_cnn(), precision)
    assert ops == ["Conv", "MaxPool", "Add", "Relu", "Conv", "GlobalAveragePool", "Reshape"]


@pytest.mark.parametrize("tensor", ["stem", "active"])
def test_a_tensor_that_is_also_an_output_keeps_its_bias(tmp_path, tensor):
    assert "Add" not in rewritten(tmp_path, exported_cnn(f", float[N,16,16,16] {tensor}"))


@pytest.mark.parametrize(
    ("mean", "op"), [("axes=[2,3], keepdims=0", "Flatten"), ("axes=[1,2]", "ReduceMean")]
)
def test_only_a_mean_over_the_image_becomes_a_pool(tmp_path, mean, op):
    assert op in rewritten(tmp_path, exported_cnn(mean=mean))


@pytest.mark.parametrize(
    ("inner", "outer"),
    [
        *(([unknown, 8, unknown, unknown],) * 2 for unknown in (-1, "?")),
        (["None", 8, "None", "None"], ["N", 8, "A", "B"]),
        (None, [-1, 8, -1, -1]),
    ],
)
def test_wrong_shape_labels_are_not_written_into_a_reshape(tmp_path, inner, outer):
    proto = graphs.model(
        """g (float[N,3,H,W] image) => (float[N,8,A,B] y) {
            features = Conv(image, w)  sizes = Shape(features)  swapped = Gather(sizes, order)
            turned = Reshape(features, swapped)  y = Relu(turned)
        }""",
        w=graphs.normal(8, 3, 1, 1),
        order=[0, 1, 3, 2],
    )
    label = onnx.helper.make_tensor_value_info
    proto.graph.value_info.extend(label(name, 1, inner) for name in ("features", "turned"))
    proto.graph.output[0].CopyFrom(label("y", 1, outer))
    file = Calibrated(tmp_path, proto, FEED).variant(lean_convs="on")[1] / "model.onnx"
    assert graphs.run(file, {"image": graphs.normal(2, 3, 4, 6)})["y"].shape == (2, 8, 6, 4)


def test_labels_from_before_the_input_was_made_dynamic_are_dropped(tmp_path):
    proto = graphs.model(
        """g (float[N,3,H,W] image) => (float[N,8] y) {
            features = Conv(image, w)  batch = Shape<end=1>(image)
            sizes = Concat<axis=0>(batch, rest)  flat = Reshape(features, sizes)
            y = ReduceMax<axes=[2], keepdims=0>(flat)
        }""",
        w=graphs.normal(8, 3, 1, 1),
        rest=[8, -1],
    )
    for name, shape in (("features", ["N", 8, 16, 16]), ("flat", ["N", 8, 256])):
        proto.graph.value_info.append(onnx.helper.make_tensor_value_info(name, 1, shape))
    file = Calibrated(tmp_path, proto, FEED).variant(lean_convs="on")[1] / "model.onnx"
    assert graphs.run(file, {"image": graphs.normal(2, 3, 4, 6)})["y"].shape == (2, 8)


@pytest.mark.parametrize(("declared", "size"), [(None, "N"), (-1, "y_dim0"), ("rows", "rows")])
def test_only_an_outputs_blank_size_is_inferred(tmp_path, declared, size):
    proto = exported_cnn()
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [declared, 8]))
    assert Calibrated(tmp_path, proto, FEED).facts.signature.outputs[0].shape == (size, 8)

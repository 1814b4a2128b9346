"""The rewrite that stores a resized weight."""

import onnx
import pytest

from planforge.losses import relative_error
from support import graphs
from support.variants import WEAKLY_TYPED, Calibrated


def fitted(attributes='mode="cubic"', source="grid", size="5,6"):
    """Position embeddings that are resized to the input, whose size is read from its shape."""
    return graphs.model(
        f"""g (float[N,4,{size}] x) => (float[N,4,{size}] y) {{
            sizes = Shape(x)  height = Gather(sizes, third)  width = Gather(sizes, fourth)
            target = Concat<axis=0>(leading, height, width)
            channels = Gather(sizes, second)  layout = Concat<axis=0>(square, channels)
            table = Reshape(embeddings, layout)  grid = Transpose<perm=[0,3,1,2]>(table)
            mean = ReduceMean<axes=[0]>(x)
            positions = Resize<{attributes}>({source}, , , target)
            placed = Add(x, positions)  y = Conv(placed, filters)
        }}""",
        embeddings=graphs.normal(1, 81, 4),
        filters=graphs.normal(4, 4, 1, 1),
        square=[1, 9, 9],
        leading=[1, 4],
        second=[1],
        third=[2],
        fourth=[3],
    )


def is_stored(folder, proto, precision="fp32"):
    feed = {"x": graphs.normal(24, 4, 5, 6)}
    model = Calibrated(folder, proto, feed)
    _, variant = model.variant(
        WEAKLY_TYPED, precision=precision, lean_shapes="on", fold_resizes="on"
    )
    rewritten = onnx.load(variant / "model.onnx")
    error = relative_error(*(graphs.run(one, feed)["y"] for one in (rewritten, proto)))
    assert error < {"fp32": 1e-5, "fp16": 5e-3}[precision]
    is_gone = "Resize" not in {node.op_type for node in rewritten.graph.node}
    assert ("fold_resizes" in model.facts.traits) == is_gone
    return is_gone


@pytest.mark.parametrize(
    ("attributes", "precision"),
    [
        *(('mode="cubic"', precision) for precision in ("fp32", "fp16")),
        ('mode="linear", coordinate_transformation_mode="align_corners"', "fp32"),
        ('mode="nearest", coordinate_transformation_mode="asymmetric"', "fp32"),
    ],
)
def test_resized_position_embeddings_are_stored(tmp_path, attributes, precision):
    assert is_stored(tmp_path, fitted(attributes), precision)


@pytest.mark.parametrize("change", [{"source": "mean"}, {"size": "H,W"}], ids=str)
def test_what_depends_on_the_input_is_resized_in_each_call(tmp_path, change):
    assert not is_stored(tmp_path, fitted(**change))

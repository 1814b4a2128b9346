"""`shortcuts=merged`: the same results from one convolution fewer."""

import onnx
import pytest

from planforge.losses import relative_error
from support import graphs
from support.variants import TYPED, WEAKLY_TYPED, Calibrated, run_exactly

IMAGES = {"image": graphs.normal(48, 16, 8, 8)}
STRIDED = {"inner": "strides=[2,2], pads=[1,1,1,1]", "shortcut": "Conv<strides=[2,2]>(x, w3)"}


def bottleneck(inner="pads=[1,1,1,1]", shortcut="Conv(x, w3)", activation="Relu(inner)", more=""):
    """The block's own branch is a hundred times as large as its input, until its last layer."""
    return graphs.model(
        f"""g (float[N,16,8,8] image) => (float[N,32,H,W] y) {{
            stem = Conv(image, w0)  x = Relu(stem)  mean = GlobalAveragePool(x)
            inner = Conv<{inner}>(x, w1, b1)  active = {activation}
            own = Conv(active, w2, b2)  short = {shortcut}
            sum = Add(short, own)  {more or "y = Relu(sum)"}
        }}""",
        w0=graphs.normal(16, 16, 1, 1, scale=0.25),
        w1=graphs.normal(16, 16, 3, 3, seed=1, scale=8),
        w2=graphs.normal(32, 16, 1, 1, seed=2, scale=0.0025),
        w3=graphs.normal(32, 16, 1, 1, seed=3, scale=0.25),
        b1=graphs.normal(16, seed=4, scale=30),
        b2=graphs.normal(32, seed=5),
    )


def merged(folder, proto, dialect=WEAKLY_TYPED, pins=None, **knobs):
    """How many convolutions are left, and the error."""
    model = Calibrated(folder, proto, IMAGES)
    _, graph = model.variant(dialect, pins, precision="int8", shortcuts="merged", **knobs)
    count = sum(node.op_type == "Conv" for node in onnx.load(graph / "model.onnx").graph.node)
    feed = {"image": IMAGES["image"][:4]}
    if dialect is TYPED:
        actual = run_exactly(graph, feed)[0]
    else:
        actual = graphs.run(graph / "model.onnx", feed)["y"]
    return count, relative_error(actual, graphs.run(proto, feed)["y"])


@pytest.mark.parametrize("form", [{}, STRIDED], ids=["plain", "strided"])
@pytest.mark.parametrize(("dialect", "smoothing"), [(TYPED, "off"), (WEAKLY_TYPED, "0.5")])
def test_a_shortcut_joins_the_convolution_that_it_is_added_to(tmp_path, form, dialect, smoothing):
    count, error = merged(tmp_path, bottleneck(**form), dialect, smoothing=smoothing)
    assert (count, error < 0.04) == (3, True)


@pytest.mark.parametrize(
    ("form", "pins"),
    [
        ({"shortcut": "Conv(mean, w3)"}, None),  # the sum broadcasts it
        ({"activation": "Tanh(inner)"}, None),  # which cannot be stretched
        ({"more": "y = Mul(sum, short)"}, None),
        ({"more": "peak = ReduceMax(active)  y = Div(sum, peak)"}, None),
        ({}, {"fp32": ["short_node"]}),
    ],
)
def test_one_that_cannot_is_left(tmp_path, form, pins):
    assert merged(tmp_path, bottleneck(**form), pins=pins)[0] == 4

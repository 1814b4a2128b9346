"""TensorRT-RTX builds what each precision and rewrite writes, for four kinds of model."""

from pathlib import Path

import numpy as np
import pytest

from planforge.backends.protocol import EngineSpec
from planforge.precision.registry import PRECISIONS
from planforge.precision.search_axes import PRECISION
from planforge.routes.route import Route
from planforge.routes.space import Axis, Space
from planforge.shapes.settings import DimRange, ProfileSettings, resolve_profiles
from planforge.tuning.trials.engines import EngineStore
from planforge.variants.writer import VariantWriter
from support import block_graphs, graphs, runtimes
from support.graphs import normal
from support.variants import Calibrated


def detector():
    """A YOLO's neck and head: two scales, joined, with decoded boxes beside their scores."""
    return graphs.model(
        """g (float[N,3,32,32] image) => (float[N,16,256] found) {
            stem = Conv<pads=[1,1,1,1], strides=[2,2]>(image, w0)
            gate = Sigmoid(stem)  fine = Mul(stem, gate)
            coarse = Conv<pads=[1,1,1,1], strides=[2,2]>(fine, w1)
            scaled = Mul(coarse, gain)  shifted = Add(scaled, gain)
            wide = Resize<mode="nearest">(shifted, , twice)
            both = Concat<axis=1>(fine, wide)
            head = Conv(both, w2)  flat = Reshape(head, candidates)
            offsets, logits = Split<axis=1>(flat, parts)
            moved = Add(offsets, anchors)  boxes = Mul(moved, stride)  scores = Sigmoid(logits)
            found = Concat<axis=1>(boxes, scores)
        }""",
        w0=normal(32, 3, 3, 3, scale=0.2),
        w1=normal(32, 32, 3, 3, scale=0.06),
        w2=normal(16, 64, 1, 1, scale=0.1),
        gain=1 + normal(1, 32, 1, 1, scale=0.1),
        twice=np.array([1, 1, 2, 2], np.float32),
        candidates=[0, 16, 256],
        parts=[4, 12],
        anchors=normal(1, 4, 256),
        stride=2.0,
    )


def recurrent(op, gates):
    return graphs.model(
        f"""g (float[N,S,128] x) => (float[N,64] y) {{
            projected = MatMul(x, w_in)  steps = Transpose<perm=[1,0,2]>(projected)
            states, last = {op}<hidden_size=128>(steps, w, r)  state = Squeeze(last, nil)
            y = MatMul(state, w_out)
        }}""",
        w_in=normal(128, 64, scale=0.1),
        w=normal(1, 128 * gates, 64, scale=0.1),
        r=normal(1, 128 * gates, 128, scale=0.1),
        w_out=normal(128, 64, scale=0.1),
        nil=[0],
    )


MODELS = {
    "cnn": lambda: (graphs.cnn(), {"image": normal(24, 3, 16, 16)}),
    "transformer": lambda: (block_graphs.encoder("eager", blocks=1, length="S"), graphs.tokens(24)),
    "detector": lambda: (detector(), {"image": normal(24, 3, 32, 32)}),
    "lstm": lambda: (recurrent("LSTM", 4), {"x": normal(24, 12, 128)}),
    "gru": lambda: (recurrent("GRU", 3), {"x": normal(24, 12, 128)}),
}
CASES = [(kind, p) for kind in MODELS for p in PRECISIONS if (kind, p) != ("detector", "int4")]


@pytest.mark.extended
@pytest.mark.parametrize(("kind", "precision"), CASES)
def test_builds_as_it_is_and_with_every_rewrite(workers, tmp_path, kind, precision):
    info = runtimes.require("tensorrt_rtx", to_run=False)
    model = Calibrated(tmp_path, *MODELS[kind]())
    signature, traits = model.facts.signature, model.facts.traits
    dims = {"N": DimRange(1, 2, 4)}
    if any("S" in spec.dims for spec in signature.inputs):
        dims["S"] = DimRange(2, 12, 64)
    profiles = resolve_profiles({"main": ProfileSettings(dims=dims)}, signature)
    rewrites = [
        knob
        for knob in info.knobs
        if knob.layer == "graph" and knob.matters(traits) and not knob.unavailable
        if knob.name != "pack_tokens"  # it changes the inputs, and has builds of its own
    ]
    axes = [Axis(knob, ("off", "on"), "off", "on") for knob in rewrites]
    space = Space([Axis(PRECISION, (precision,), precision, precision), *axes])
    template = EngineSpec("", signature, profiles, {"compute_capability": "89"})
    writer = VariantWriter(model.export, model.rewriter(info.dialect), {})
    store = EngineStore(tmp_path / "store", space, template, writer, tmp_path / "timing", {})
    for knobs in ({}, {knob.name: "on" for knob in rewrites}):
        route = Route({"precision": precision, **knobs})
        built = store.build(route, workers["tensorrt_rtx"])
        assert Path(store.spec(route).folder, "model.plan").stat().st_size
        assert built.variant.precision_share[precision] > 0

"""Ops that the real TensorRT-RTX refuses, and the graphs that it is given instead."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from planforge.backends.protocol import EngineSpec, Refused
from planforge.backends.tensorrt import parsing
from planforge.graph import files
from planforge.precision.search_axes import PRECISION
from planforge.routes.route import Route
from planforge.routes.space import Axis, Space
from planforge.shapes.settings import DimRange, ProfileSettings, resolve_profiles
from planforge.tuning.trials.engines import EngineStore
from planforge.variants.writer import VariantWriter
from support import faulty, graphs, runtimes
from support.projects import Project
from support.variants import Calibrated

FEED = {"x": graphs.normal(12, 4, 8, 8)}
extended = pytest.mark.extended


def between_convolutions(call):
    text = f"""g (float[N,4,8,8] x) => (float[N,4,8,8] y) {{
        c = Conv(x, w)  d = {call}  e = Conv(d, w)  y = {call.replace("(c", "(e")} }}"""
    return graphs.model(text, 18, w=graphs.normal(4, 4, 1, 1), size=np.array([8, 8]))


def store_for(folder, proto, precision):
    dialect = runtimes.require("tensorrt_rtx", to_run=False).dialect
    model = Calibrated(folder, proto, FEED)
    signature, sizes = model.facts.signature, ProfileSettings(dims={"N": DimRange(1, 2, 4)})
    profiles = resolve_profiles({"main": sizes}, signature)
    template = EngineSpec("", signature, profiles, {"compute_capability": "89"})
    space = Space([Axis(PRECISION, ("fp32", precision), "fp32", precision)])
    writer = VariantWriter(model.export, model.rewriter(dialect), {})
    return EngineStore(folder / "store", space, template, writer, folder / "timing", {})


@pytest.mark.parametrize(
    ("call", "precision", "remedy"),
    [
        ("Mish(c)", "bf16", "fp32"),
        pytest.param("MeanVarianceNormalization(c)", "fp16", "fp32", marks=extended),
        pytest.param("ConvTranspose(c, w)", "bf16", "fp32", marks=extended),  # it parses
        pytest.param("CenterCropPad<axes=[2,3]>(c, size)", "fp16", "expanded", marks=extended),
    ],
)
def test_a_refused_op_does_not_sink_its_precision(workers, tmp_path, call, precision, remedy):
    op, route = call.partition("(")[0].partition("<")[0], Route({"precision": precision})
    store = store_for(tmp_path, between_convolutions(call), precision)
    variant = store.build(route, workers["tensorrt_rtx"]).variant
    assert Path(store.spec(route).folder, "model.plan").stat().st_size
    assert {op: how.partition(":")[0] for op, how in variant.workarounds.items()} == {op: remedy}
    assert variant.precision_share[precision] >= 0.5
    assert (set(variant.kept_high) == {"d_node", "y_node"}) == (remedy == "fp32")
    store.keep_only([route], graphs=())  # the graph that is kept for trtexec is written again
    nodes = files.load(Path(store.request(route).graph)).graph
    types = [node.outputs[0].dtype.name for node in nodes if node.op_type == op]
    assert types == (["FLOAT"] * 2 if remedy == "fp32" else [])


def test_an_op_without_a_definition_is_refused_in_the_parsers_words(workers, tmp_path):
    text = "g (float[N,4,8,8] x) => (float[N,4] y) { c = Conv(x, w)  y = Det(c) }"
    store = store_for(tmp_path, graphs.model(text, w=graphs.normal(4, 4, 1, 1)), "fp16")
    with pytest.raises(Refused, match=r"\(Det\): TensorRT does not have this op"):
        store.build(Route({"precision": "fp16"}), workers["tensorrt_rtx"])


def test_only_a_failure_of_inference_is_put_down_to_a_node():
    def blamed(text):
        names = ("conv_1", "conv_12", "up")
        return getattr(parsing.with_its_node(Refused(text), names), "node", None)

    assert blamed("Could not infer output types: {ForeignNode[conv_12...y]}, up filter") == "up"
    assert blamed("Could not infer output types: conv_13, setup") is None
    assert blamed("Could not find any implementation for node conv_1") is None


def test_a_release_says_what_was_expanded_and_can_be_rebuilt(tmp_path):
    """The parser is simulated here, so that the engine can run."""
    python = faulty.interpreter(tmp_path / "worker", [{"lacks_op": "Mish"}])
    data, overrides = {"x": graphs.normal(20, 4, 8, 8)}, [f"backend.python={python}"]
    project = Project(tmp_path / "project", between_convolutions("Mish(c)"), data, overrides)
    assert project.build().manifest["workarounds"] == {"Mish": "expanded: it has no Mish"}
    assert "Mish" not in {node.op_type for node in files.load(project.release).graph}
    earlier = shutil.copytree(project.release, project.folder / "earlier")
    for way in ("replay", "refit"):
        project.set({"tune.search": way, "tune.from": earlier.name})
        manifest = project.build(["compose", "tune", "validate", "serialize"]).manifest
        assert manifest["provenance"]["rebuild"]["passed"] == way
        assert list(manifest["workarounds"]) == ["Mish"]

"""`narrow_inputs`, from the search to the loader."""

import shutil

import jsonschema
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import planforge
from planforge.errors import PlanforgeError
from planforge.rewrites.narrow_inputs import NarrowInputs
from planforge.runtime import manifest
from support import faulty, graphs
from support.manifests import schema
from support.projects import Project

TO_TUNE = ["compose", "export", "prepare", "calibrate", "tune"]
FORCED = ["release.interface=loader", "space.knobs.narrow_inputs=on", "tune.objective.inputs=host"]


@pytest.fixture(scope="module")
def narrowed(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("narrowed"), overrides=FORCED).build()


def test_run_takes_what_it_did_and_fp16_too(narrowed):
    (real,) = onnx.load(narrowed.release / "model.onnx").graph.input
    assert real.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    assert narrowed.manifest["inputs"][0]["dtype"] == "float32"
    assert narrowed.manifest["engine_dtypes"]["x"] == "float16"
    jsonschema.validate(narrowed.manifest, schema())
    x = graphs.normal(5, 16)
    with planforge.load(narrowed.release) as engine:
        found = engine.run({"x": x})["y"]
        pinned = engine.host_arrays({"x": x.shape})
        pinned["x"][...] = x
        assert pinned["x"].dtype == np.float16
        np.testing.assert_array_equal(engine.run(pinned)["y"], found)
        with pytest.raises(PlanforgeError, match="'x' has a value beyond 65504"):
            engine.run({"x": x * 1e6})
    np.testing.assert_allclose(found, graphs.run(graphs.mlp(), {"x": x})["y"], 0.01, 0.01)


def test_a_loader_that_knows_only_packing_refuses_it(narrowed, monkeypatch):
    monkeypatch.setattr(manifest, "FORMAT_VERSION", manifest.PACKED_FORMAT)
    with pytest.raises(PlanforgeError, match="format version 3"):
        planforge.load(narrowed.release)


def test_the_plain_interface_neither_searches_nor_rebuilds_it(narrowed, tmp_path):
    project = narrowed.copy(tmp_path / "copy")
    shutil.copytree(narrowed.release, project.folder / "earlier")
    project.params(set={"tune": {"search": "replay", "from": "earlier"}}, release=None)
    with pytest.raises(PlanforgeError, match=r"it is narrowed.*release\.interface=loader"):
        project.build(["compose", "tune"])
    project.set({"space.knobs.narrow_inputs": "on"})
    with pytest.raises(PlanforgeError, match=r"narrow_inputs.*needs release\.interface=loader"):
        project.build(["compose"])


def test_inputs_that_fp16_cannot_tell_apart_fail_the_gate(tmp_path):
    model = graphs.model(
        "g (float[N,4] x) => (float[N,4] y) { c = Constant<value_float=1000.0>() y = Sub(x, c) }"
    )
    project = Project(tmp_path, model, {"x": 1000 + graphs.normal(60, 4)}, FORCED)
    with pytest.raises(PlanforgeError, match=r"no route passed.*inaccurate"):
        project.build(TO_TUNE)


def test_a_graph_in_fp16_reads_the_input_without_a_cast():
    model = graphs.model(
        "g (float[N,4] x, float[N] t) => (float16[N,4] y, float[N] u) "
        "{ h = Cast<to=10>(x) y = Relu(h) u = Neg(t) }"
    )
    graph = NarrowInputs()(ir.from_proto(model)).model.graph
    assert [value.dtype.name for value in graph.inputs] == ["FLOAT16", "FLOAT"]
    assert [node.op_type for node in graph] == ["Relu", "Neg"]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("interface", "inputs", "tried"),
    [("loader", "host", True), ("loader", "device", False), ("plain", "host", False)],
)
def test_it_is_searched_only_where_uploads_are_timed(tmp_path, interface, inputs, tried):
    model = graphs.model("g (float[N,40000] x) => (float[N,40000] y) { y = Tanh(x) }")
    python = faulty.interpreter(tmp_path / "worker", on_gpu=True)
    overrides = [f"backend.python={python}", "tune.budget.trials=4"]
    overrides += [f"release.interface={interface}", f"tune.objective.inputs={inputs}"]
    project = Project(tmp_path / "project", model, {"x": graphs.normal(30, 40000)}, overrides)
    routes = [trial["route"] for trial in project.build(TO_TUNE).trials]
    assert any(route.get("narrow_inputs") == "on" for route in routes) == tried
    shortlist = (project.folder / "build/main/finalists/shortlist.json").read_text()
    assert ("A call uploads 1 MB" in shortlist) == (interface == "plain")

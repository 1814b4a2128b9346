"""TensorRT's compiler knobs: against a double, and for owners of 11.1 against the real thing."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from planforge.backends.protocol import BuildRequest, EngineSpec
from planforge.backends.registry import open_backend
from planforge.errors import PlanforgeError
from planforge.graph import interface
from planforge.shapes.settings import DimRange, ProfileSettings, resolve_profiles
from support import graphs, runtimes, tensorrt11
from support.projects import Project


@pytest.fixture
def rtx():
    runtimes.require("tensorrt_rtx", to_run=False)
    return open_backend("tensorrt_rtx")


def request_for(folder, knobs):
    onnx.save(graphs.rename(graphs.mlp(), {"x": "in:0"}), folder / "model.onnx")
    signature = interface.signature(ir.load(folder / "model.onnx"))
    profiles = resolve_profiles({"main": ProfileSettings(dims={"N": DimRange(1, 4, 8)})}, signature)
    spec = EngineSpec(str(folder), signature, profiles, {"compute_capability": "89", **knobs})
    return BuildRequest(str(folder), spec)


def test_the_database_becomes_knobs_and_a_route_reaches_the_builder(rtx, monkeypatch, tmp_path):
    built = tensorrt11.add_build_routes(monkeypatch, rtx._library)
    knobs = {knob.name: knob.values for knob in rtx.describe(0).knobs if knob.layer == "compiler"}
    assert (len(knobs), knobs["-tile:size"]) == (4, ("s", "m", "l"))
    rtx.build(request_for(tmp_path, {"-fold": "off", "-depth": "9"}))
    rtx.build(request_for(tmp_path, {}))
    assert built == ["-fold=off -depth=9", ""]
    assert (tmp_path / "model.plan").stat().st_size


@pytest.mark.parametrize(
    ("knobs", "keeps_route", "message"),
    [
        ({"-fold": "maybe"}, True, "-fold has no value 'maybe'"),
        ({"-folds": "on"}, True, "did you mean -fold"),
        ({"-fold": "off"}, False, "was given the route '-fold=off', but holds ''"),
    ],
)
def test_what_tensorrt_would_ignore_is_refused(
    rtx, monkeypatch, tmp_path, knobs, keeps_route, message
):
    built = tensorrt11.add_build_routes(monkeypatch, rtx._library, keeps_route)
    with pytest.raises(PlanforgeError, match=message):
        rtx.build(request_for(tmp_path, knobs))
    assert built == []


def test_an_empty_database_is_a_clear_error(rtx, tmp_path):
    assert not [knob for knob in rtx.describe(0).knobs if knob.layer == "compiler"]
    with pytest.raises(PlanforgeError, match="has no compiler knobs"):
        rtx.build(request_for(tmp_path, {"-fold": "off"}))


def test_the_command_that_reproduces_a_route(rtx, tmp_path):
    knobs = {"-fold": "off", "-tile:size": "l", "optimization_level": "4", "tf32": "off"}
    words = shlex.split(rtx.command(request_for(tmp_path, knobs)))
    assert set(words) >= {
        f"--onnx={tmp_path}/model.onnx",
        "--optShapes='in:0':4x16",
        "--builderOptimizationLevel=4",
        "--noTF32",
        "--setBuildRoute=-fold=off -tile:size=l",
    }


def real_switches():
    knobs = runtimes.require("tensorrt").knobs
    found = [k for k in knobs if k.layer == "compiler" and set(k.values) == {"on", "off"}]
    return found or pytest.skip("needs TensorRT 11.1 or later")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt"])
def test_real_tensorrt_builds_a_route_and_we_refuse_a_bad_value(bench):
    knob = next(knob for knob in real_switches() if knob.name == "-reshape_ppg")
    feed = {"x": graphs.normal(4, 16)}
    with bench.load(bench.build(graphs.mlp(), knobs={knob.name: "off"})) as engine:
        np.testing.assert_allclose(
            engine.run(feed)["y"], graphs.run(graphs.mlp(), feed)["y"], atol=2e-2
        )
    with pytest.raises(PlanforgeError, match="has no value"):
        bench.build(graphs.mlp(), knobs={knob.name: "maybe"})


@pytest.mark.gpu
def test_real_tensorrt_is_searched_over_all_its_knobs(tmp_path):
    names, python = {knob.name for knob in real_switches()}, runtimes.python_for("tensorrt")
    overrides = ["backend=tensorrt", "space=compiler", "tune.budget.trials=12"]
    project = Project(tmp_path, overrides=overrides + [f"backend.python={python}"] * bool(python))
    manifest = project.build().manifest
    assert names <= set(manifest["route"])
    assert len({tuple(trial["route"][name] for name in names) for trial in project.trials}) > 1
    assert Path(project.release / "model.plan").exists()

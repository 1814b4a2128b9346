"""What follows from a rewrite's declaration."""

import re
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
import yaml

from planforge.backends.registry import BACKENDS
from planforge.config.schema import typed
from planforge.rewrites import registry
from planforge.routes.settings import SpaceSettings, resolve_space
from support import faulty, graphs
from support.projects import Project

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/compatibility/stored/v1/project/conf/space"


def knobs_of(name):
    return (*registry.knobs(BACKENDS[name].dialect), *BACKENDS[name].knobs)


def axes(space, backend, knobs):
    resolved = resolve_space(space, backend, knobs, {}, [], None).axes
    return {name: (set(a.values), a.guess, a.when) for name, a in resolved.items()}


def stored(*names):
    """A space of the first release, which listed every knob."""
    backends = {name: {} for name in BACKENDS}
    for name in names:
        for backend, listed in yaml.safe_load((STORED / name).read_text())["backends"].items():
            backends[backend] |= listed
    usable = {"model": {"path": "m"}, "data": {"path": "d"}}
    return typed(usable | {"space": {"backends": backends}}).space


@pytest.fixture
def new_rewrite(monkeypatch):
    """The one that CONTRIBUTING.md walks through."""
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)
    scope = {}
    exec(code, scope)
    monkeypatch.setattr(registry, "REWRITES", [*registry.REWRITES, scope["SingleRelu"]])


def test_a_knob_has_one_meaning_on_every_backend():
    meanings = {}
    for knob in (knob for name in BACKENDS for knob in knobs_of(name)):
        meaning = (knob.layer, knob.default, knob.values, knob.help)
        assert meanings.setdefault(knob.name, meaning) == meaning


@pytest.mark.parametrize("backend", ["tensorrt", "ort_cuda", "ort_cpu"])
@pytest.mark.parametrize("files", [["quick.yaml"], ["quick.yaml", "thorough.yaml"]])
def test_the_ready_spaces_hold_what_the_first_release_listed(backend, files):
    ready = SpaceSettings(files[-1].removesuffix(".yaml"))
    listed = axes(stored(*files), backend, knobs_of(backend))
    if (backend, ready.base) == ("tensorrt", "quick"):  # a build each, and seldom any gain
        del listed["optimization_level"], listed["aux_streams"], listed["tiling"]
    if (backend, ready.base) == ("ort_cuda", "quick"):  # its GELU is as fast as the tanh form
        del listed["gelu_approximation"]
    found = axes(ready, backend, knobs_of(backend))
    assert found == listed


def test_an_earlier_project_searches_a_new_rewrite_but_none_that_it_took_out(new_rewrite):
    space, knobs = stored("quick.yaml"), knobs_of("tensorrt")
    del space.backends["tensorrt"]["lean_masks"]
    found = axes(space, "tensorrt", knobs)
    assert ("single_relu" in found, "lean_masks" in found) == (True, False)
    assert "single_relu" not in axes(replace(space, knobs={"single_relu": None}), "tensorrt", knobs)
    assert list(axes(SpaceSettings(knobs={"tf32": "off"}), "tensorrt", knobs)) == ["tf32"]


def test_an_earlier_thorough_space_searches_what_only_thorough_offers(new_rewrite):
    spaces = (stored("quick.yaml"), stored("quick.yaml", "thorough.yaml"))
    found = ["single_relu" in axes(space, "ort_cpu", knobs_of("ort_cpu")) for space in spaces]
    assert found == [False, True]


@pytest.mark.parametrize(("second", "left"), [("Relu", 1), ("Tanh", 2)])
def test_a_rewrite_says_whether_it_changed_anything(new_rewrite, second, left):
    text = f"g (float[N] x) => (float[N] y) {{ r = Relu(x)  y = {second}(r) }}"
    model = ir.from_proto(graphs.model(text))
    result = registry.REWRITES[-1]()(model)
    assert (result.modified, len(result.model.graph), len(model.graph)) == (left == 1, left, 2)
    assert ("single_relu" in registry.traits(model)) == (left == 1)


def test_a_rewrite_that_changes_nothing_costs_no_build(tmp_path):
    project = faulty.tuned(tmp_path, [], {"one_token": "on"})
    trials = project.build(["compose", "export", "prepare", "calibrate", "tune"]).trials
    assert [trial["route"]["one_token"] for trial in trials] == ["on", "off"]
    assert len(faulty.events(tmp_path / "worker", "span")) == 1


def test_a_rewrite_that_is_set_as_an_option_is_applied(tmp_path):
    data, option = {"x": graphs.normal(20, 6, 64)}, "backend.options.fused_gelu=on"
    project = Project(tmp_path, graphs.token_classifier(), data, [option]).build()
    ops = {node.op_type for node in onnx.load(project.release / "model.onnx").graph.node}
    assert ops & {"Erf", "Gelu"} == {"Gelu"}

"""A mistake in the config stops the run before any build, with the key, the value and the fix."""

import json

import pytest

from planforge.errors import PlanforgeError
from support import faulty, graphs
from support.projects import Project


@pytest.fixture
def project(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PLANFORGE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "config-cache"))
    return Project(tmp_path)


def error_of(project, *stages):
    with pytest.raises(PlanforgeError) as error:
        project.build(stages or ["compose"])
    return str(error.value)


@pytest.mark.parametrize(
    ("key", "value", "fix"),
    [
        ("tune.budget.trails", 3, "did you mean trials"),
        ("tune.budget.trials", "many", "a valid integer"),
        ("tune.budget.trials", True, "a valid integer"),
        ("tune.budget.trials", 0, "above 0"),
        ("tune.search", "best", "auto"),
        ("backend.devise", 1, "did you mean device"),
        ("backend.options.thread", 2, "did you mean threads"),
        ("backend.options.threads", "two", "a number"),
        ("space.knobs.spinning", "maybe", "off, on"),
        ("space.knobs.cuda_graph", "on", "one of"),
        ("model.path", "absent.onnx", "dvc pull"),
        ("profile.main.dims.N.mini", 1, "did you mean min"),
        ("profile.main.dims.N.opt", 1.5, "a valid integer"),
        ("gate.checks.cosine.limit", -1, "largest loss"),
        ("gate.checks.x.metric", "cosin", "did you mean cosine"),
    ],
)
def test_a_bad_setting(project, key, value, fix):
    project.set({key: value})
    problem, _, advice = error_of(project).partition("\nFix: ")
    assert problem.startswith(f"{key} = ")
    assert str(value) in problem
    assert fix in advice


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"precision": "fp61"}, "did you mean fp16"),
        ({"precision": "tf32"}, "has no tf32"),
        ({"precison": "fp16"}, "did you mean precision"),
        ({"model": {"path": "other.onnx"}}, "++set.model.KEY"),
        ({"targets": {"main": {"export": "gone"}}}, "targets.main.export = 'gone'"),
        ({"targets": {"main": {"export": "main", "model": "minilm"}}}, "under `exports`"),
        ({"targets": {"a; rm": {"export": "main"}}}, "rename it"),
        ({"backend": "tensorrt", "set": {"backend.python": "/absent/python"}}, "cannot be started"),
        ({"model": "minilm", "set": {"model.revision": "main"}}, "40-digit commit"),
        ({"set": {"profile.main.dims.N.min": 9}}, "min 9 > opt 8"),
    ],
)
def test_bad_params(project, changes, expected):
    project.params(**changes)
    assert expected in error_of(project)


def test_broken_yaml_names_the_file(project):
    project.write("conf/tune/default.yaml", "budget: {trials: [")
    assert "default.yaml" in error_of(project)


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ({"dims": {"batch": 4}}, "profile.main.dims.batch = 4: the model has no dynamic dimension"),
        ({}, "dimension 'N' of input x float32[N, 16] has no range"),
        ({"inputs": {"x": {"min": [1, 8], "opt": [1, 8], "max": [2, 8]}}}, "takes [N, 16]"),
        (
            {"dims": {"N": 2}, "values": {"x": {"min": [1], "opt": [1], "max": [1]}}},
            "no shape-tensor",
        ),
    ],
)
def test_a_profile_that_does_not_fit_the_model(tmp_path, profile, expected):
    project = Project(tmp_path, overrides=[f"backend.python={faulty.interpreter(tmp_path / 'w')}"])
    project.write("conf/profile/own.yaml", {"main": profile})
    project.build(["compose", "export", "prepare", "calibrate"])
    builds = faulty.events(tmp_path / "w", "build")
    assert expected in error_of(project, "tune")
    assert faulty.events(tmp_path / "w", "build") == builds


def test_a_profile_that_the_model_cannot_run(tmp_path):
    text = """g (float[N,L] x) => (float[N,L] y) {
        shape = Shape<start=1>(x)
        positions = Slice(table, zero, shape)
        y = Add(x, positions)
    }"""
    model = graphs.model(text, table=graphs.normal(40), zero=[0])
    project = Project(tmp_path, model, {"x": graphs.normal(20, 8)}, ["profile.main.dims.L.max=41"])
    project.build(["compose", "export", "prepare", "calibrate"])
    assert "profile.main at max = {'x': [32, 41]}" in error_of(project, "tune")


def test_on_and_off_stay_knob_values_and_exponents_stay_numbers(project):
    project.write("conf/space/quick.yaml", "knobs:\n  spinning: [on, off]\n  prepacking: 'off'\n")
    project.edit(
        "params.yaml",
        "set:\n",
        "set:\n  gate.checks.l1.limit: 1e-5\n  backend.options.memory_arena: off\n",
    )
    project.build()
    assert [trial["route"]["spinning"] for trial in project.trials] == ["on", "on"]
    assert project.manifest["route"] == {"precision": "fp32", "spinning": "on", "prepacking": "off"}
    assert project.manifest["backend"]["options"] == {"memory_arena": "off"}
    assert project.manifest["gates"][0]["limit"] == 1e-5


def test_targets_override_their_export_which_overrides_the_top_level(project):
    project.params(
        tune={"budget": {"trials": 5}},
        exports={"main": {"precision": "fp32"}},
        targets={"a": {"export": "main"}, "b": {"export": "main", "precision": "fp16"}},
    )
    project.build(["compose"])
    slices = [
        json.loads((project.folder / f"build/_config/tune/{n}.json").read_text()) for n in "ab"
    ]
    assert [s["target"]["precision"]["name"] for s in slices] == ["fp32", "fp16"]
    assert [s["tune"]["budget"]["trials"] for s in slices] == [5, 5]

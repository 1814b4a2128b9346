"""Spaces, objectives, limits and warm starts, through the stages."""

import json
import shutil

import numpy as np
import pytest

from planforge.errors import PlanforgeError
from planforge.tuning.trials.workloads import Workload
from support import faulty, graphs, tensorrt11
from support.faulty import tuned
from support.projects import Project, command

OFF = {"spinning": "off"}


def changed(trial):
    return (trial["route"]["spinning"], trial["route"]["prepacking"])


def test_a_clearly_slow_route_is_dropped_before_its_accuracy_run(tmp_path):
    project = tuned(tmp_path, [{"when": OFF, "latency": 3, "output": "nan"}]).build()
    slow = [trial for trial in project.trials if trial["route"]["spinning"] == "off"]
    assert {(trial["status"], len(trial["gates"])) for trial in slow} == {("slow", 0)}


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("latency_ms=7", "takes 8 ms"),
        ("engine_mb=0.001", "engine_mb is 0.001"),
        ("device_memory_mb=9", "uses no GPU"),
    ],
)
def test_a_missed_limit_releases_nothing(tmp_path, limit, message):
    project = tuned(tmp_path, [{"when": OFF, "latency": 0.8}], overrides=[f"tune.limits.{limit}"])
    with pytest.raises(PlanforgeError, match=message):
        project.build()
    assert not project.release.exists()


def test_a_budget_in_seconds(tmp_path):
    assert len(tuned(tmp_path, [], overrides=["tune.budget.seconds=0.001"]).build().trials) == 1


def test_a_warm_start_is_tried_first(tmp_path):
    both = {"spinning": "off", "prepacking": "off"}
    project = tuned(tmp_path, [{"when": both, "latency": 0.5}], overrides=["tune.search=full"])
    shutil.copytree(project.build().release, project.folder / "earlier")
    project.params(tune={"search": "auto", "budget": {"trials": 2}})
    assert project.build().manifest["latency_ms"]["tuned"] == 10
    project.set({"tune.warm_start": "earlier"})
    assert project.build().manifest["latency_ms"]["tuned"] == 5


def test_a_mix_is_timed_on_its_shapes_and_may_not_leave_the_profile(tmp_path):
    project = tuned(tmp_path, [])
    mix = [{"dims": {"N": 1}, "weight": 3}, {"dims": {"N": 21}}]
    project.set({"tune.objective": {"metric": "throughput", "mix": mix}})
    assert project.build().manifest["samples_per_second"] == pytest.approx(6 / 0.01)
    project.set({"tune.objective": {"mix": [{"dims": {"N": 33}}]}})
    with pytest.raises(PlanforgeError, match=r"tune.objective.mix.0.dims"):
        project.build()


@pytest.mark.parametrize(
    ("metric", "value"), [("median", 1.75), ("throughput", 3.25), ("p90", 4), ("p99", 41)]
)
def test_each_objective_weighs_the_shapes(metric, value):
    timings = [(0, 1.0)] * 19 + [(0, 41.0)] + [(1, 4.0)] * 5
    assert Workload([{}, {}], [3, 1], metric).latency(timings) == pytest.approx(value)


def test_static_shapes_never_narrow_the_profile(tmp_path):
    project = Project(
        tmp_path, graphs.transformer(), graphs.tokens(40), ["space.knobs.static_shapes=on"]
    )
    assert project.build().manifest["route"]["static_shapes"] == "on"
    for size in (1, 32):
        hidden = graphs.run(project.release / "model.onnx", graphs.tokens(size))["hidden"]
        np.testing.assert_allclose(
            hidden, graphs.run(graphs.transformer(), graphs.tokens(size))["hidden"], atol=1e-4
        )


@pytest.mark.extended
def test_conditions_and_knobs_that_cannot_matter(tmp_path):
    knobs = {
        "spinning": ["on", "off"],
        "prepacking": {"values": ["on", "off"], "when": OFF},
        "gelu_approximation": ["off", "on"],
    }
    project = tuned(tmp_path, [], knobs, ["tune.search=full"])
    assert command(project.folder, "planforge", "routes", "--count").stdout == "6\n"
    assert list(map(changed, project.build().trials)) == [
        ("on", "on"),
        ("off", "on"),
        ("off", "off"),
    ]
    assert len(command(project.folder, "planforge", "routes").stdout.splitlines()) == 3
    listed = command(project.folder, "planforge", "knobs", "spin*").stdout.splitlines()
    assert listed[-1].split()[:5] == ["spinning", "builder", "on", "on", "off"]


@pytest.mark.parametrize("space", [{"compiler": ["fold", "-tile:*"]}, {"route_file": "routes.txt"}])
def test_compiler_knobs_are_searched_with_a_timing_cache_each(tmp_path, space):
    project = tuned(tmp_path, [])
    project.write("routes.txt", "# tiles\r\n-tile:size=[s|m|l]\r\n-fold=[on|off]\r\n")
    project.write("conf/space/quick.yaml", space)
    with pytest.raises(PlanforgeError, match=r"knob database .* is empty"):
        project.build()
    rules = [{"when": {"-tile:size": "l"}, "latency": 0.9}]
    faulty.interpreter(tmp_path / "worker", rules, "11.1", tensorrt11.DATABASE)
    route = project.build().manifest["route"]
    assert (route["-tile:size"], route["-fold"]) == ("l", "on")
    caches = list(filter(None, faulty.events(tmp_path / "worker", "timing_cache")))
    assert len(set(caches)) == len(caches) >= 4


def test_routes_prints_an_expression_without_a_project(tmp_path):
    (tmp_path / "db.json").write_text(json.dumps(json.loads(tensorrt11.DATABASE), indent=1))
    arguments = ("--knobs", "db.json", "--search", "fast", "--", "-fold=[on|off] -depth=2")
    printed = command(tmp_path, "planforge", "routes", *arguments).stdout
    assert printed == "-fold=on -depth=2\n-fold=off -depth=2\n"

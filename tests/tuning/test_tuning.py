"""The tune, validate and serialize stages, against a runtime with known latencies and faults."""

import pytest

from planforge.errors import PlanforgeError
from planforge.workers.client import WorkerBug
from support import faulty
from support.faulty import tuned
from support.projects import STAGES

OFF = {"spinning": "off"}


def changes(route):
    defaults = {
        "precision": "fp32",
        "fp16_rung": "0",
        "spinning": "on",
        "prepacking": "on",
        "replay": "off",
    }
    return {name: value for name, value in route.items() if defaults[name] != value}


def test_what_helps_is_combined_and_runtime_knobs_reuse_the_engine(tmp_path):
    rules = [{"when": OFF, "latency": 0.8}, {"when": {"replay": "on"}, "latency": 0.5}]
    project = tuned(tmp_path, rules, {"spinning": ["on", "off"], "replay": ["off", "on"]})
    manifest = project.build().manifest
    assert changes(manifest["route"]) == {"spinning": "off", "replay": "on"}
    assert manifest["latency_ms"] == {"default": 10, "tuned": 4}
    assert changes(project.trials[0]["route"]) == {}
    builds = faulty.events(tmp_path / "worker", "build")
    assert len(project.trials) > 2
    assert [knobs.get("spinning") for knobs in builds[1:]] == [None, "off"]  # after the probe's


def test_the_default_ships_unless_clearly_beaten(tmp_path):
    assert (
        changes(tuned(tmp_path, [{"when": OFF, "latency": 0.995}]).build().manifest["route"]) == {}
    )


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ({"build": "segfault"}, "crashed", "SIGSEGV"),
        pytest.param(
            {"build": "hang"}, "timed_out", "deadline_seconds", marks=pytest.mark.extended
        ),
        ({"output": "nan"}, "inaccurate", "NaN"),
        ({"output": "scaled"}, "inaccurate", "relative"),
        ({"output": "row_leak"}, "inaccurate", "relative"),
    ],
)
def test_a_bad_route_costs_only_its_trials(tmp_path, fault, status, cause):
    rules = [
        {"when": OFF, "latency": 0.1, **fault},
        {"when": {"prepacking": "off"}, "latency": 0.5},
    ]
    project = tuned(tmp_path, rules, overrides=["tune.deadline_seconds=4"]).build()
    bad = [trial for trial in project.trials if trial["route"]["spinning"] == "off"]
    assert bad
    assert all(trial["status"] == status and cause in trial["message"] for trial in bad)
    assert changes(project.manifest["route"]) == {"prepacking": "off"}


def test_a_bug_of_ours_stops_the_run(tmp_path):
    with pytest.raises(WorkerBug, match="a bug of ours"):
        tuned(tmp_path, [{"when": OFF, "build": "bug"}]).build()


def test_the_budget_limits_the_trials(tmp_path):
    assert len(tuned(tmp_path, [], overrides=["tune.budget.trials=2"]).build().trials) == 2


def test_a_finalist_that_fails_validation_gives_way_to_the_next(tmp_path):
    project = tuned(tmp_path, [{"when": OFF, "latency": 0.5, "output": "wrong_at_max"}]).build()
    rejected = project.manifest["rejected_finalists"]
    assert project.manifest["route"]["spinning"] == "on"
    assert rejected[0]["route"]["spinning"] == "off"
    assert "main.max" in rejected[0]["reason"]
    step = project.manifest["next_steps"][0]
    assert "`spinning=off` was 2.0x as fast as this release, but failed" in step
    assert "only at the profiles' corners, first at main.max: x [" in step


@pytest.mark.parametrize(
    ("factor", "fix"),
    [
        (1.015, "If that is acceptable, raise"),
        (1.1, "task may accept"),
        (1.5, "keep the gate as it is"),
    ],
)
def test_the_advice_names_the_failed_check_and_relaxes_only_a_narrow_miss(tmp_path, factor, fix):
    fast = {"when": OFF, "latency": 0.5}
    project = tuned(tmp_path, [fast]).build(STAGES[:-2])
    faulty.interpreter(tmp_path / "worker", [fast | {"factor": factor}])
    step = project.build(STAGES[-2:]).manifest["next_steps"][0]
    assert f"on 'y' was {factor - 1:.3g}, and the limit is 0.01." in step
    assert fix in step


def test_the_advice_on_a_finalist_that_did_not_load_has_no_path(tmp_path):
    fast = {"when": OFF, "latency": 0.5}
    project = tuned(tmp_path, [fast]).build(STAGES[:-2])
    faulty.interpreter(
        tmp_path / "worker", [fast | {"refuse": f"cannot open {tmp_path}/a.so\nin frame 1"}]
    )
    step = project.build(STAGES[-2:]).manifest["next_steps"][0]
    assert "failed validation: cannot open" in step and step.endswith("a.so.")
    assert str(tmp_path) not in step


@pytest.mark.parametrize(
    ("fault", "stage"), [("scaled", "no route"), ("wrong_at_max", "no finalist")]
)
def test_nothing_is_released_if_nothing_passes(tmp_path, fault, stage):
    project = tuned(tmp_path, [])
    project.build(["compose"])
    faulty.interpreter(tmp_path / "worker", [{"output": fault}])
    with pytest.raises(PlanforgeError, match=rf"{stage} passed.*closest miss.*the limit is 0.01"):
        project.build()
    assert not project.release.exists()
    assert project.trials


def test_a_named_precision_is_binding_though_the_default_is_faster(tmp_path):
    rules = [{"when": {"precision": "fp16"}, "latency": 2}]
    manifest = tuned(tmp_path, rules, overrides=["precision=fp16"]).build().manifest
    assert manifest["precision_share"] == {"fp16": 1.0}
    assert manifest["latency_ms"] == {"default": 10, "tuned": 20}


def test_an_engine_that_changed_after_validation_is_not_released(tmp_path):
    project = tuned(tmp_path, []).build()
    before = project.manifest
    for engine in (project.folder / "build/main/finalists").glob("*/model.onnx"):
        engine.unlink()
        engine.write_bytes(b"something else")
    with pytest.raises(PlanforgeError, match="not the one that was validated"):
        project.build(["serialize"])
    assert project.manifest == before
    assert [path.name for path in project.release.parent.iterdir()] == ["main"]

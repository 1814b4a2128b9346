"""A route that is wrong only at a small corner is repaired by the search, not lost after it."""

import numpy as np
import pytest

from planforge.errors import PlanforgeError
from planforge.io import records
from planforge.release import findings
from planforge.tuning.trials.results import Shortlist, read_trials
from support import faulty, graphs
from support.projects import Project


def pooling_project(tmp_path, *overrides, compiles=False):
    """The mean of 64 positions is small, so its INT8 scale clips the mean of one."""
    text = """g (float[N,S,32] x) => (float[N,32] y) {
        a = MatMul(x, w0)
        b = MatMul(a, w0)
        mean = ReduceMean<axes=[1], keepdims=0>(b)
        h = Mul(mean, uneven)
        y = MatMul(h, w1)
    }"""
    w0, uneven = np.linalg.qr(graphs.normal(32, 32))[0], np.float32([6] + [1] * 31)
    model = graphs.model(text, w0=w0, w1=w0 / uneven[:, None], uneven=uneven)
    rules = [{"when": {"precision": "int8"}, "latency": 0.5}]
    rules += [{"when": {"int8_rung": str(n)}, "latency": 1 + n / 5} for n in range(1, 6)]
    python = faulty.interpreter(tmp_path / "worker", rules, compiles=compiles)
    settings = [f"backend.python={python}", "profile.main.dims.S={min: 1, opt: 64, max: 64}"]
    data = {"x": graphs.normal(300, 64, 32)}
    project = Project(tmp_path / "project", model, data, [*settings, *overrides])
    project.write("conf/space/quick.yaml", {"knobs": {"calibration": "max"}})
    project.write("conf/gate/default.yaml", {"checks": {"relative": {"limit": 0.2}}})
    return project


def int8_trials(project):
    own = (trial for trial in project.trials if trial["route"]["precision"] == "int8")
    return [(trial["route"]["int8_rung"], trial["status"]) for trial in own]


def test_a_higher_rung_ships_and_the_summary_names_the_corner(tmp_path):
    project = pooling_project(tmp_path, "precision=auto", "tune.budget.trials=20").build()
    assert ("0", "inaccurate") in int8_trials(project)
    manifest = project.manifest
    assert (list(manifest["kept_high"]), manifest["rejected_finalists"]) == (["y_node"], [])
    (step,) = (step for step in manifest["next_steps"] if "at the corner main.min" in step)
    assert "x [1, 1, 32]" in step
    measure = findings.telling_measure(read_trials(project.release / "trials.jsonl"))
    assert max(measure.values.values()) < measure.limit  # the chart is of the samples alone


def test_simulation_spares_the_build_of_the_failing_rung(tmp_path):
    project = pooling_project(tmp_path, "precision=int8", "tune.budget.trials=2", compiles=True)
    assert int8_trials(project.build()) == [("1", "passed")]


def test_the_least_budget_still_ships(tmp_path):
    overrides = "precision=auto", "tune.budget.trials=20", "tune.budget.seconds=0.001"
    assert pooling_project(tmp_path, *overrides).build().manifest["rejected_finalists"] == []


def test_if_nothing_passes_the_corners_shapes_are_named(tmp_path):
    project = pooling_project(tmp_path, "precision=int8", "space.knobs.int8_rung=0")
    with pytest.raises(PlanforgeError, match=r"(?s)no route passed.*main.min: x \[1, 1, 32\]"):
        project.build()


@pytest.mark.parametrize("misses_again", [False, True])
def test_validation_decides_a_narrow_miss_of_a_drift(tmp_path, misses_again):
    speeds = [{"when": {knob: "off"}, "latency": 0.5} for knob in ("spinning", "prepacking")]
    doubtful = [{"when": {"spinning": "off"}, "output": "slightly_off_alone"}]
    project = faulty.tuned(tmp_path, speeds + doubtful, overrides=["tune.finalists=1"])
    project.write("conf/gate/default.yaml", {"checks": {"embedding": {"limit": 0.99999}}})
    project.build(["compose", "export", "prepare", "calibrate", "tune"])
    assert "inaccurate" not in {trial["status"] for trial in project.trials}
    faulty.interpreter(tmp_path / "worker", speeds + doubtful * misses_again)
    manifest = project.build(["validate", "serialize"]).manifest
    assert manifest["changes"].keys() == {"prepacking", *["spinning"] * (not misses_again)}
    assert len(manifest["rejected_finalists"]) == misses_again


def test_a_leader_in_doubt_ships_with_a_higher_rung_in_reserve(tmp_path):
    project = pooling_project(tmp_path, "precision=auto", "tune.budget.trials=20")
    project.write("conf/gate/default.yaml", {"checks": {"embedding": {"limit": 0.995}}})
    assert project.build().manifest["route"]["int8_rung"] == "0"
    shortlist = records.read(Shortlist, project.folder / "build/main/finalists/shortlist.json")
    assert [one.changes.get("int8_rung") for one in shortlist.finalists][:2] == [None, "1"]


def test_the_reserve_ships_if_validation_confirms_the_miss(tmp_path):
    project = pooling_project(tmp_path, "precision=auto", "tune.budget.trials=20")
    project.write("conf/gate/default.yaml", {"checks": {"embedding": {"limit": 0.998}}})
    assert project.build().manifest["route"]["int8_rung"] == "1"
    (rejection,) = project.manifest["rejected_finalists"]
    assert rejection["reason"].count("on main.min") == 1


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_a_layer_that_clips_only_the_corner_is_the_first_to_leave_int8(tmp_path, precision):
    text = """g (float[N,S,32] x) => (float[N,32] y) {
        wide = Mul(x, uneven)
        a = MatMul(wide, w0)
        b = MatMul(a, w1)
        c = MatMul(b, w1)
        d = MatMul(c, w1)
        mean = ReduceMean<axes=[1], keepdims=0>(d)
        y = MatMul(mean, w1)
    }"""
    w1, uneven = np.linalg.qr(graphs.normal(32, 32))[0], np.float32([4] + [1] * 31)
    model = graphs.model(text, w0=w1 / uneven[:, None], w1=w1, uneven=uneven)
    rules = [{"when": {"precision": "int8"}, "latency": 0.5}]
    rules += [{"when": {"int8_rung": str(n)}, "latency": 1 + n / 5} for n in range(1, 6)]
    settings = [f"backend.python={faulty.interpreter(tmp_path / 'worker', rules)}"]
    settings += ["profile.main.dims.S={min: 1, opt: 64, max: 64}", f"precision={precision}"]
    data = {"x": graphs.normal(300, 64, 32)}
    project = Project(tmp_path / "project", model, data, [*settings, "tune.budget.trials=20"])
    project.write("conf/space/quick.yaml", {"knobs": {"calibration": "max"}})
    project.write("conf/gate/default.yaml", {"checks": {"relative": {"limit": 0.2}}})
    kept = project.build().manifest["kept_high"]
    assert list(kept) == ["y_node"]
    assert "at the smallest corner" in kept["y_node"]

"""Several builds at once on one GPU: a draft may promote a route, but it never ships."""

import itertools

import pytest

from planforge.errors import ConfigError
from planforge.tuning import drafting
from planforge.tuning.clock import Clock
from planforge.tuning.trials.draft_builds import DraftBuilds
from support import faulty
from support.projects import Project

KNOBS = {name: ["on", "off"] for name in ("spinning", "prepacking", "memory_pattern")}
FASTER = {"when": {"prepacking": "off"}, "latency": 0.5}
DRAFTING = ("tune.builds_at_once=3", "tune.budget.seconds=3600", "tune.budget.trials=null")


def project_with(tmp_path, rules, *overrides, compiles=True, gpus=()):
    rules = [*rules, {"distinct": 1, "in_company": 1}]
    python = faulty.interpreter(tmp_path / "worker", rules, gpus=gpus, compiles=compiles)
    settings = [f"backend.python={python}", *DRAFTING, *overrides]
    project = Project(tmp_path / "project", overrides=settings)
    project.write("conf/space/quick.yaml", {"knobs": KNOBS})
    return project


def run_out_of_time_after_the_drafts(monkeypatch):
    def finish(self):
        self._loop.clock.seconds = 0
        self._loop.clock.check()

    monkeypatch.setattr(drafting.Drafting, "finish", finish)


def test_a_route_whose_drafts_are_slow_is_built_alone_and_wins(tmp_path):
    project = project_with(tmp_path, [FASTER, {"in_company": 4}]).build()
    assert faulty.events(tmp_path / "worker", "draft")
    assert project.manifest["changes"] == {"prepacking": "off"}
    assert project.manifest["latency_ms"]["tuned"] == pytest.approx(5)
    assert not any(trial["draft"] for trial in project.trials)


def test_a_leading_draft_ships_as_a_build_of_its_own_with_no_timings_from_company(
    tmp_path, monkeypatch, capsys
):
    run_out_of_time_after_the_drafts(monkeypatch)
    project = project_with(tmp_path, [FASTER, {"in_company": 1.2, "build_luck": [1] * 40}]).build()
    assert project.manifest["latency_ms"]["tuned"] == pytest.approx(5)
    assert "6.000 ms" in capsys.readouterr().out
    timings = (project.release / "timing.cache").read_text().split()
    assert timings and "draft" not in timings
    left = sum(trial["draft"] for trial in project.trials)
    assert left and any(f"only as drafts: {left}." in s for s in project.manifest["next_steps"])
    assert len(list(project.folder.glob(".planforge/timing/*/*"))) == 1


def test_a_draft_that_is_only_lucky_does_not_ship(tmp_path, monkeypatch):
    run_out_of_time_after_the_drafts(monkeypatch)
    manifest = project_with(tmp_path, [{"in_company": 0.5}]).build().manifest
    assert (manifest["changes"], manifest["latency_ms"]["tuned"]) == ({}, pytest.approx(10))


def test_a_build_that_fails_in_company_gets_its_trial_alone(tmp_path, monkeypatch):
    run_out_of_time_after_the_drafts(monkeypatch)
    project = project_with(tmp_path, [FASTER | {"in_company": "memory"}]).build()
    assert project.manifest["changes"] == {"prepacking": "off"}
    assert "crashed" not in {trial["status"] for trial in project.trials}


def test_a_later_search_without_drafts_builds_them_alone(tmp_path, monkeypatch):
    run_out_of_time_after_the_drafts(monkeypatch)
    project = project_with(tmp_path, [FASTER, {"in_company": 4}]).build()
    assert project.manifest["changes"] == {}
    project.set({"tune.builds_at_once": 1})
    assert project.build().manifest["changes"] == {"prepacking": "off"}


def test_no_drafts_are_begun_in_the_last_part_of_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(drafting, "_SHARE_ALONE", 1)
    project = project_with(tmp_path, [FASTER]).build()
    assert project.manifest["changes"] == {"prepacking": "off"}
    assert not faulty.events(tmp_path / "worker", "draft")


def test_every_draft_is_in_the_log_when_the_time_ends_right_after_them(tmp_path, monkeypatch):
    def promote(self, route):
        if self._loop.trials[route].draft:
            self._loop.clock.seconds = 0
            self._loop.clock.check()

    monkeypatch.setattr(drafting.Drafting, "promote", promote)
    project = project_with(tmp_path, [FASTER]).build()
    assert sum(trial["draft"] for trial in project.trials) == 3
    assert any("only as drafts: 3." in step for step in project.manifest["next_steps"])


def test_no_more_drafts_begin_than_leave_time_for_builds_alone(tmp_path, monkeypatch):
    widths, measure = [], DraftBuilds.measure

    def watched(self, *arguments):
        widths.append(self.width)
        return measure(self, *arguments)

    monkeypatch.setattr(DraftBuilds, "measure", watched)
    # Of 3,600 s, one build alone is kept. Two drafts then take 1,950 s, and three 2,600 s.
    monkeypatch.setattr(Clock, "expected", lambda self, builds: 1300 * builds)
    project_with(tmp_path, [FASTER]).build()
    assert set(widths) == {2}


@pytest.mark.extended
def test_drafts_overlap_each_other_and_nothing_else(tmp_path, monkeypatch):
    run_out_of_time_after_the_drafts(monkeypatch)
    project_with(tmp_path, [FASTER, {"build_seconds": 3}], gpus=["A100"]).build()
    spans = faulty.events(tmp_path / "worker", "span")
    pairs = itertools.combinations(sorted(spans, key=lambda span: span["start"]), 2)
    overlaps = [a["draft"] and b["draft"] for a, b in pairs if b["start"] < a["end"]]
    assert overlaps and all(overlaps)


@pytest.mark.parametrize(
    ("override", "compiles", "cause"),
    [
        ("tune.budget.seconds=null", True, "set tune.budget.seconds"),
        ("tune.builds_at_once=0", True, "not positive"),
        ("tune.executor=ray", True, "one GPU of this machine"),
        ("tune.seed=0", False, "no build step"),
    ],
)
def test_drafts_are_refused_where_they_cannot_help(tmp_path, override, compiles, cause):
    with pytest.raises(ConfigError, match=cause):
        project_with(tmp_path, [], override, compiles=compiles).build()

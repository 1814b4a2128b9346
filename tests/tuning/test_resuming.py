"""Searches that are killed, run twice at once, or run again with other settings."""

import functools
import json
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from planforge.runtime.verify import verify
from planforge.tuning import search_cache
from support import faulty, graphs, killing
from support.faulty import tuned
from support.killing import eventually, has_ended
from support.projects import ENVIRONMENT, command

OFF = {"spinning": "off"}
BEFORE = ("compose", "export", "prepare", "calibrate")
TUNE = ("compose", "tune")


def journal(project):
    """The whole lines of every journal."""
    files = sorted(project.folder.glob(".planforge/searches/*/journal.jsonl"))
    return [json.loads(line) for f in files for line in f.read_text().split("\n")[:-1]]


def story(project):
    return [(trial["route"], trial["status"], trial["latency_ms"]) for trial in project.trials]


@pytest.mark.extended
def test_thirty_kills_change_nothing(tmp_path):
    knobs = {name: ["on", "off"] for name in ("spinning", "prepacking", "memory_arena", "replay")}
    rules = [
        {"when": OFF, "latency": 0.8},
        {"when": {"replay": "on"}, "latency": 0.9},
        {"when": {"prepacking": "off"}, "latency": 2},
        {"when": {"memory_arena": "off"}, "latency": 0.7, "output": "scaled"},
    ]
    project = tuned(tmp_path, rules, knobs, ["tune.budget.trials=8"]).build(BEFORE)
    _, writes = killing.run(project)
    winner, expected, keys = project.manifest["route"], story(project), journal(project)
    assert (winner["spinning"], winner["replay"], winner["memory_arena"]) == ("off", "on", "on")
    chance, kills, with_trials = random.Random(7), 0, 0
    while kills < 30:
        shutil.rmtree(project.folder / ".planforge/searches")
        killed = True
        while killed:
            finished, builds = journal(project), len(faulty.events(tmp_path / "worker", "build"))
            moment = chance.randint(1, writes * 2 // 3 if finished else writes)
            killed, _ = killing.run(
                project, moment if kills < 30 else None, chance.choice((0, 0.005))
            )
            kills, with_trials = kills + killed, with_trials + (killed and bool(journal(project)))
            assert journal(project)[: len(finished)] == finished
            rebuilt = faulty.events(tmp_path / "worker", "build")[builds:]
            assert not [line for line in finished if line["route"] in rebuilt]
            if project.release.exists():
                assert verify(project.release).route == winner
        assert (project.manifest["route"], story(project)) == (winner, expected)
        assert [line["key"] for line in journal(project)] == [line["key"] for line in keys]
        assert [path.name for path in project.release.parent.iterdir()] == ["main"]
    assert with_trials >= 15


@pytest.mark.parametrize("ending", [signal.SIGINT, "parent"])
@pytest.mark.extended
def test_no_worker_outlives_the_run_and_its_trial_is_not_held_against_the_route(tmp_path, ending):
    project = tuned(tmp_path, [{"when": OFF, "build": "hang"}]).build(BEFORE)
    command = [sys.executable, "-m", "planforge_stages", "tune", "main"]
    if ending == "parent":  # as DVC starts a stage
        command = [sys.executable, "-c", f"import subprocess; subprocess.run({command})"]
    environment = ENVIRONMENT | {"DVC_ROOT": str(project.folder)}
    heeding = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a job may not
    with subprocess.Popen(command, cwd=project.folder, env=environment, preexec_fn=heeding) as run:
        try:
            eventually(lambda: OFF in faulty.events(tmp_path / "worker", "build"))
        finally:
            run.send_signal(signal.SIGKILL if ending == "parent" else ending)
    eventually(lambda: has_ended(faulty.events(tmp_path / "worker", "span")[-1]["pid"]))
    assert {line["failure"] for line in journal(project)} == {None}


def test_a_full_disk_and_a_damaged_journal_cost_only_the_lines_lost(tmp_path):
    both = {"spinning": "off", "prepacking": "off"}
    rules = [{"when": {"prepacking": "off"}, "latency": 0.9}, {"when": OFF, "latency": 1.2}]
    project = tuned(
        tmp_path, [*rules, {"when": both, "build": "disk_full"}], None, ["tune.search=full"]
    )
    with pytest.raises(OSError, match="No space left"):
        project.build()
    [file] = project.folder.glob(".planforge/searches/*/journal.jsonl")
    first, second, third = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(first + b"\0\0\0\n" + second + third[:40])
    faulty.interpreter(tmp_path / "worker", rules)
    route = project.build().manifest["route"]
    assert (route["spinning"], route["prepacking"]) == ("on", "off")
    assert [json.loads(line)["route"] for line in file.read_bytes().splitlines()[3:]] == [OFF, both]


def test_a_fault_costs_one_trial_and_its_log_is_kept(tmp_path):
    faults = {"spinning": "sticky", "prepacking": "memory", "memory_arena": "killed"}
    rules = [{"when": {name: "off"}, "build": fault} for name, fault in faults.items()]
    knobs = {name: ["on", "off"] for name in ("memory_pattern", *faults)}
    project = tuned(tmp_path, rules, knobs, ["tune.search=fast"]).build([*BEFORE, "tune"])
    assert [trial["status"] for trial in project.trials] == ["passed", *["crashed"] * 3, "passed"]
    logs = [file.read_text() for file in project.folder.glob(".planforge/searches/*/logs/*")]
    assert sum("CUDA error 700" in log for log in logs) == 1
    assert sum("out of memory" in log for log in logs) == 2


@pytest.mark.extended
def test_a_longer_deadline_tries_again_what_ran_into_the_shorter(tmp_path):
    project = tuned(tmp_path, [{"when": OFF, "build": "hang"}], {"spinning": ["on", "off"]})
    project.set({"tune.deadline_seconds": 4})
    assert project.build([*BEFORE, "tune"]).trials[1]["status"] == "timed_out"
    faulty.interpreter(tmp_path / "worker")
    assert project.build(TUNE).trials[1]["status"] == "timed_out"
    project.set({"tune.deadline_seconds": 60})
    assert project.build(TUNE).trials[1]["status"] == "passed"


def test_what_reuses_trials_and_what_does_not(tmp_path):
    project = tuned(tmp_path, [], {"spinning": ["on", "off"]}, ["tune.search=full"])

    def measured(changes=None, stages=(*BEFORE, "tune")):
        before = len(journal(project))
        project.set(changes or {})
        project.build(stages)
        return len(journal(project)) - before

    assert (
        measured({"tune.budget.trials": 1, "gate.checks": {"e": {"metric": "l2", "limit": 9}}}) == 1
    )
    assert measured({"tune.budget.trials": 20}, TUNE) == 1
    assert measured({"gate.checks": {"e": {"metric": "l2", "limit": 99}}}, TUNE) == 0
    project.write("conf/precision/fp32.yaml", {"name": "auto"})  # another calibration
    assert measured() == len(project.trials) - 2 > 0
    project.write("conf/precision/fp32.yaml", {"name": "fp32"})
    assert measured({"tune.timing.seconds": 0.02}) == 2
    faulty.interpreter(tmp_path / "worker", driver="other")
    assert measured() == 2
    np.savez(project.folder / "data.npz", x=graphs.normal(60, 16) * 2)
    assert measured() == 2


def test_a_rung_that_names_other_nodes_is_another_trial(tmp_path):
    project = tuned(tmp_path, [], {"spinning": "on"}, ["precision=fp16", "tune.search=full"])
    project.build(BEFORE)
    file = project.folder / "build/main/calibration/ladders.json"
    ladder = json.loads(file.read_text())["fp16"]
    assert len(ladder["groups"]) > 1
    for groups, lines in ((ladder["groups"], 3), (ladder["groups"][::-1], 4)):
        file.write_text(json.dumps({"fp16": ladder | {"groups": groups, "rungs": [0, 1]}}))
        assert len(project.build(["tune"]).trials) == 3
        assert (
            len({line["key"] for line in journal(project) if "again" not in line["key"]}) == lines
        )


@pytest.mark.extended
def test_two_runs_at_once_share_their_trials(tmp_path):
    project = tuned(tmp_path, [{"build_seconds": 0.1}], overrides=["tune.search=full"])
    project.build(BEFORE)
    command = [sys.executable, "-m", "planforge_stages", "tune", "main"]
    runs = [subprocess.Popen(command, cwd=project.folder, env=ENVIRONMENT) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert len(journal(project)) == len(project.trials) == 4
    verify(project.build(["validate", "serialize"]).release)


def test_the_cache_is_bounded_can_be_moved_and_can_be_cleared(tmp_path, monkeypatch):
    names = ("spinning", "prepacking", "memory_arena", "memory_pattern")
    rules = [{"when": {name: "off"}, "latency": 0.95 - i / 20} for i, name in enumerate(names)]
    project = tuned(tmp_path, rules, {name: ["on", "off"] for name in names}, ["tune.search=full"])
    monkeypatch.setenv("PLANFORGE_CACHE_DIR", str(tmp_path / "saved"))
    assert len(project.build([*BEFORE, "tune"]).trials) == 16
    assert not (project.folder / ".planforge").exists()
    assert len(list(tmp_path.glob("saved/searches/*/engines/*"))) <= 5
    restored = (tmp_path / "saved").rename(tmp_path / "restored")
    monkeypatch.setenv("PLANFORGE_CACHE_DIR", str(restored))
    builds = faulty.events(tmp_path / "worker", "build")
    project.build(TUNE)
    assert faulty.events(tmp_path / "worker", "build") == builds
    (restored / "mine.txt").write_text("not planforge's")
    with search_cache.search_folder(restored, "running", print):
        cleaned = command(project.folder, "planforge", "clean", PLANFORGE_CACHE_DIR=str(restored))
    assert "1 search(es) that are running" in cleaned.stdout
    assert [path.name for path in restored.glob("searches/*/")] == ["running"]
    assert (restored / "mine.txt").exists()


def test_only_recent_searches_keep_their_engines(tmp_path):
    for index in range(12):
        with search_cache.search_folder(tmp_path, str(index), print) as folder:
            (folder / "engines").mkdir()
            (folder / search_cache.JOURNAL).touch()
    assert len(list(tmp_path.glob("searches/*/engines"))) == 9
    assert len(list(tmp_path.glob("searches/*/journal.jsonl"))) == 12
    assert (folder / "engines").exists()

"""A built project, searched again for longer, and its two releases side by side."""

import argparse
import shutil
import statistics
from pathlib import Path

from benchmarks.speed.own_rivals import differences
from benchmarks.speed.race import Race
from benchmarks.waiting import building

from planforge.project.workspace import Workspace
from planforge.runtime.engine import engine_spec
from planforge.runtime.verify import verify
from planforge.search.comparison import speedup
from planforge.tuning.trials.results import read_trials
from planforge.workers.client import Worker

from .results import Result


def measure(folder: Path, wait: building.Wait, options: argparse.Namespace) -> Result:
    """`folder` holds the project, built at default settings."""
    backend, workspace = options.backend, Workspace(folder / "project")
    short, long = folder / "default-release", workspace.release("main")
    if not short.exists():  # or an earlier long search has replaced the project's own
        shutil.copytree(long, short)
    settings = {
        "tune.budget.trials": None,
        "tune.budget.seconds": options.seconds,
        "tune.builds_at_once": options.builds_at_once,
    }
    building.build_target(workspace.root, "main", {"space": "thorough", "set": settings})
    model, spec = workspace.export("main").graph, engine_spec(verify(short), short, 0)
    with Worker(backend, options.python if backend == "tensorrt" else None) as worker:
        race = Race(wait["workload"], model, workspace, spec, worker, folder)
        with race.stack:
            rounds = race.rounds({release: race.release(release) for release in (short, long)})
    trials = read_trials(long / "trials.jsonl")
    return Result(
        wait,
        options.seconds,
        len(trials),
        sum(trial.draft for trial in trials),
        differences(short, long),
        statistics.geometric_mean(rounds[short]),
        statistics.geometric_mean(rounds[long]),
        speedup(rounds[short], rounds[long]),
    )

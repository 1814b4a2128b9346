"""Where the tune stage's time goes. Run it in a project that has been built as far as `calibrate`.

It uses the project's backend and space, a cache of its own, and changes nothing in `build/`.
"""

import argparse
import contextlib
import functools
import io
import os
import shutil
import tempfile
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from planforge.accuracy.gate import Gate
from planforge.io import records
from planforge.project.composing import Project
from planforge.project.slices import TuneSlice, read_slice
from planforge.project.workspace import Workspace
from planforge.tuning.order import Order
from planforge.tuning.settings import BudgetSettings
from planforge.tuning.trials.engines import EngineStore
from planforge.tuning.trials.results import read_trials
from planforge.workers.client import Worker
from planforge_stages import tune

WORKER, SCORING, GRAPHS = "building and running in the worker", "scoring", "waiting for graphs"
OWN, ONCE = "the tuner's own, during the search", "the tuner's own, before and after it"
spent, stack = Counter(), []


def clock(owner: object, name: str, title: str) -> None:
    """Counts the main thread's time in a method, less that in other clocked methods."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def timed(*arguments: object, **options: object) -> object:
        if threading.current_thread() is not threading.main_thread():
            return method(*arguments, **options)
        stack.append(title)
        start = time.perf_counter()
        try:
            return method(*arguments, **options)
        finally:
            took = time.perf_counter() - start
            spent[stack.pop()] += took
            if stack:
                spent[stack[-1]] -= took

    setattr(owner, name, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="main")
    parser.add_argument("--search", default="full")
    parser.add_argument("--seconds", type=float, default=15, help="the search's budget")
    options = parser.parse_args()
    project, name = Workspace(), options.target
    settings = Project(project).settings(name)
    budget = BudgetSettings(None, options.seconds)
    config = replace(
        read_slice(TuneSlice, project.slice("tune", name)),
        tune=replace(settings.tune, search=options.search, budget=budget, executor="local"),
    )
    clock(Worker, "request", WORKER)
    clock(Gate, "measure", SCORING)
    clock(EngineStore, "variant", GRAPHS)
    clock(Order, "run", OWN)
    clock(tune, "run", ONCE)
    with tempfile.TemporaryDirectory(dir="build") as folder:
        scratch = Workspace(Path(folder))
        os.environ["PLANFORGE_CACHE_DIR"] = f"{folder}/cache"
        records.write(scratch.slice("tune", name), config)
        (scratch.root / "build/_exports").symlink_to(Path("build/_exports").resolve())
        shutil.copytree(project.target(name).calibration, scratch.target(name).calibration)
        with contextlib.redirect_stdout(io.StringIO()):
            tune.run(scratch, name)
        trials = len(read_trials(scratch.target(name).trials))
    platform = config.target.host.info.platform
    print(f"{platform.name} on {platform.device}: {trials} trials of `{options.search}`")
    for title in (WORKER, SCORING, GRAPHS, OWN, ONCE):
        print(f"{spent[title]:8.2f} s  {title}")
    useful, own = spent[WORKER] + spent[SCORING], spent[OWN] + spent[ONCE]
    print(f"own time for each trial: {spent[OWN] / trials * 1000:.1f} ms")
    print(f"overhead, with writing graphs as building: {own / (useful + spent[GRAPHS]):.1%}")
    print(f"overhead, with writing graphs as overhead: {(own + spent[GRAPHS]) / useful:.1%}")


if __name__ == "__main__":
    main()

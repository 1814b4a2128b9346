"""The tune stage's time and memory from 100 to 1,000 trials, on a tiny model.

PYTHONPATH=tests python -m benchmarks.scaling.growth
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import psutil

from planforge.cli.display import TuningDisplay
from planforge.routes.route import Route
from planforge.tuning.trials.results import Trial
from support import faulty

SWITCHES = (
    "spinning prepacking memory_arena memory_pattern parallel_nodes dynamic_blocks "
    "flush_denormals replay"
).split()
MARKS = (100, 250, 500, 750, 1000)


def main() -> None:
    knobs = {name: ["on", "off"] for name in SWITCHES}
    knobs["graph_optimization"] = ["all", "extended", "basic", "none"]
    rules = [{"when": {name: "on"}, "latency": 0.96 + i / 90} for i, name in enumerate(SWITCHES)]
    rows = {}

    def finished(self: TuningDisplay, trial: Trial, route: Route, reused: bool) -> None:
        if (count := trial.index + 1) in (1, *MARKS):
            memory = psutil.Process().memory_info().rss / 2**20
            rows.setdefault(count, (time.monotonic(), time.process_time(), memory))

    TuningDisplay.finished = finished
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        project = faulty.tuned(Path(folder), rules, knobs, ["tune.search=random"])
        project.set({"tune.budget.trials": MARKS[-1]})
        project.build(("compose", "export", "prepare", "calibrate", "tune"))
    print("| Trials | Time | The tuner's CPU time | The tuner's memory |\n|---|---|---|---|")
    start, cpu_start, _ = rows.pop(1)
    for count, (now, cpu, memory) in rows.items():
        print(f"| {count} | {now - start:.1f} s | {cpu - cpu_start:.1f} s | {memory:.1f} MB |")


if __name__ == "__main__":
    main()

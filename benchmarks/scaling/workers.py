"""`tune.search=auto` on one Ray worker and on four. Simulated: every build is a wait.

PYTHONPATH=tests python -m benchmarks.scaling.workers
"""

import argparse
import contextlib
import io
import json
import os
import random
import tempfile
import time
from pathlib import Path

from planforge.tuning.order import Order
from support import faulty, ray_cluster, tensorrt11
from support.projects import Project

KNOBS = 209


def project(folder: Path, options: argparse.Namespace) -> Project:
    """A compiler with many switches, of which four help and two hurt."""
    names = [f"-k{index:03}" for index in range(KNOBS)]
    effects = zip(
        random.Random(options.seed).sample(names, 6),
        (0.87, 0.9, 0.93, 0.95, 1.06, 1.1),
        strict=True,
    )
    rules = [{"when": {name: "on"}, "latency": factor} for name, factor in effects]
    database = json.loads(tensorrt11.DATABASE) | {
        "tuner_options": [
            {"option": n, "allowed_values": f"{n}=[on|off]", "default_value": "off"} for n in names
        ]
    }
    made = faulty.tuned(folder, [], overrides=["tune.executor=ray"])
    made.write("conf/space/quick.yaml", {"compiler": ["-k*"]})
    made.set({"tune.budget.trials": options.trials, "tune.seed": options.seed})
    rules.append({"build_seconds": options.build_seconds, "distinct": True})
    faulty.interpreter(folder / "worker", rules, "11.1", json.dumps(database))
    return made.build(("compose", "export", "prepare", "calibrate"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-seconds", type=float, default=5)
    parser.add_argument("--trials", type=int, default=70)
    parser.add_argument("--seed", type=int, default=0)
    options, run, searches, rows = parser.parse_args(), Order.run, [], []

    def timed(order: Order, guess_first: bool) -> None:
        began = time.monotonic()
        run(order, guess_first)
        searches.append(time.monotonic() - began)

    Order.run = timed
    with tempfile.TemporaryDirectory() as folder, ray_cluster.running(folder) as cluster:
        os.environ.update(cluster.environment)
        for workers, added in ((1, "a"), (4, "bcd")):
            for name in added:
                cluster.add(name)
            with contextlib.redirect_stdout(io.StringIO()):
                made = project(Path(tempfile.mkdtemp(dir=folder)), options)
                start = time.monotonic()
                made.build(["tune"])
            rows.append((time.monotonic() - start, [trial["route"] for trial in made.trials]))
            builds = len(faulty.events(made.folder.parent / "worker", "span"))
            print(
                f"{workers} worker(s): {len(made.trials)} trials, {builds} builds, the search "
                f"{searches[-1]:.1f} s, the whole stage {rows[-1][0]:.1f} s",
                flush=True,
            )
    print(f"the search {searches[0] / searches[1]:.2f}x, the stage {rows[0][0] / rows[1][0]:.2f}x")
    print(f"the same trials: {rows[0][1] == rows[1][1]}")


if __name__ == "__main__":
    main()

"""Every strategy and Optuna's TPE side by side: python -m benchmarks.search"""

import argparse
import importlib.util
import sys
from pathlib import Path

from planforge.errors import PlanforgeError
from planforge.search.strategies import NAMES

from . import claims, gains, parallel, replay

# Develop on seeds from 0, with --first-seed, so that these stay unseen.
_FIRST_SEED = 1_000_000
_TABLES = ("gains", "claims", "parallel")


def main() -> None:
    names = [*NAMES, "tpe"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument("--replay", type=Path, help="a JSON file of an exhaustively measured space")
    parser.add_argument("--search", nargs="+", choices=names, default=names)
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=_TABLES)
    parser.add_argument("--first-seed", type=int, default=_FIRST_SEED)
    parser.add_argument("--seeds", type=int, default=100, help="claims take 5x, parallel 1/20")
    parser.add_argument("--tpe-seeds", type=int, default=20, help="the same, for the slow TPE")
    options = parser.parse_args()
    if min(options.seeds, options.tpe_seeds) < 2:
        parser.error("a standard error takes at least 2 seeds")
    if "tpe" in options.search and not importlib.util.find_spec("optuna"):
        parser.error("TPE needs Optuna: pip install optuna, or name the others with --search")

    def seeds(factor: int) -> dict[str, range]:
        first = options.first_seed
        counts = {n: options.tpe_seeds if n == "tpe" else options.seeds for n in options.search}
        return {name: range(first, first + count * factor) for name, count in counts.items()}

    if options.replay:
        try:
            print(replay.report(replay.read(options.replay), seeds(1)))
        except (PlanforgeError, OSError) as error:
            sys.exit(str(error))
        return
    few = range(options.first_seed, options.first_seed + max(1, options.seeds // 20))
    tables = {
        "gains": gains.report(seeds(1)),
        "claims": claims.report(seeds(5)),
        "parallel": parallel.report(few),
    }
    for name in options.tables:
        for line in tables[name]:
            print(line, flush=True)
        print()


if __name__ == "__main__":
    main()

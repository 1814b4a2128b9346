"""Builds a workload at default settings and with a long search, and times both releases."""

import argparse
from pathlib import Path

from benchmarks.waiting import building, waits

from . import measuring, results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_search", description=__doc__)
    parser.add_argument("--backend")
    parser.add_argument("--workload", nargs="+", choices=waits.LISTED, default=list(waits.LISTED))
    building.add_options(parser)
    parser.add_argument("--seconds", type=float, help="the long search's budget")
    parser.add_argument("--builds-at-once", type=int, default=1)
    parser.add_argument("--results", type=Path, default=results.FILE)
    parser.add_argument("--merge", nargs="+", type=Path, default=[], help="results from elsewhere")
    options = parser.parse_args()
    needed = (options.data, options.models, options.work, options.seconds)
    if not (all(needed) if options.backend else options.merge):
        parser.error("give --backend, --data, --models, --work and --seconds, or --merge")
    for file in options.merge:
        results.keep(results.read(file), options.results)
    for name in map(waits.LISTED.get, options.workload if options.backend else ()):
        folder = building.folder_of(name, options.backend, options.work)
        wait = building.earlier_wait(folder) or building.build(
            name, options.backend, options, folder
        )
        result = measuring.measure(folder, wait, options)
        results.keep([result], options.results)
        print(results.table([result]), flush=True)


if __name__ == "__main__":
    main()

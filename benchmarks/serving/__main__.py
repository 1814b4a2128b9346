"""Samples a second with p99 under 20 ms, from `planforge init` to the release and its baseline."""

import argparse
from pathlib import Path

from benchmarks.waiting import building

from . import measuring, results
from .workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--backend")
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    building.add_options(parser)
    parser.add_argument("--set", nargs="+", default=[], help="further overrides for `init`")
    parser.add_argument("--results", type=Path, default=results.FILE)
    parser.add_argument("--merge", nargs="+", type=Path, default=[], help="results from elsewhere")
    options = parser.parse_args()
    if not (options.data and options.models and options.work if options.backend else options.merge):
        parser.error("give --backend, --data, --models and --work, or results to --merge")
    for file in options.merge:
        if not file.is_file():
            parser.error(f"{file} is not a file")
        results.keep(results.read(file), options.results)
    for name in options.workload if options.backend else ():
        known = {}
        for figures in measuring.figures(name, options):
            known |= figures
            result = {f"{options.backend} {name}": known}
            results.keep(result, options.results)
            print(results.text(result), flush=True)


if __name__ == "__main__":
    main()

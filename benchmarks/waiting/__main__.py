"""The wait from `planforge init` to a release, cold and at default settings, stage by stage."""

import argparse
import tempfile
from pathlib import Path

from . import building, waits
from .waits import LISTED


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waiting", description=__doc__)
    parser.add_argument("--backend")
    parser.add_argument("--workload", nargs="+", choices=LISTED, default=list(LISTED))
    building.add_options(parser)
    parser.add_argument("--results", type=Path, default=waits.FILE)
    parser.add_argument("--merge", nargs="+", type=Path, default=[], help="results from elsewhere")
    options = parser.parse_args()
    if not (options.data and options.models if options.backend else options.merge):
        parser.error("give --backend, --data and --models, or results to --merge")
    for file in options.merge:
        waits.keep(waits.read(file), options.results)
    for name in map(LISTED.get, options.workload if options.backend else ()):
        with tempfile.TemporaryDirectory() as scratch:
            folder = building.folder_of(name, options.backend, options.work or Path(scratch))
            wait = building.build(name, options.backend, options, folder)
        print(wait)
        waits.keep([wait], options.results)


if __name__ == "__main__":
    main()

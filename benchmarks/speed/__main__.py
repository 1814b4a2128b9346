"""Builds workloads, times them beside their baselines, and updates the tables of the docs."""

import argparse
from pathlib import Path

from benchmarks.waiting import building, waits
from benchmarks.waiting.workloads import CPU, GPU, WORKLOADS

from . import measuring, results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--backend", nargs="+", choices=GPU + CPU, default=[])
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS)
    building.add_options(parser)
    parser.add_argument(
        "--builds", type=int, choices=(1, 2, 3), default=3, help="of TensorRT's FP16"
    )
    parser.add_argument("--results", type=Path, default=results.FILE)
    parser.add_argument("--merge", nargs="+", type=Path, default=[], help="results from elsewhere")
    options = parser.parse_args()
    names = options.workload or WORKLOADS
    chosen = [(b, n) for b in options.backend for n in names if b in WORKLOADS[n].backends]
    for name in set(options.workload or ()) - {name for _, name in chosen}:
        parser.error(f"{name} needs --backend {' or '.join(WORKLOADS[name].backends)}")
    if not (options.data and options.models and options.work if chosen else options.merge):
        parser.error("give --backend, --data, --models and --work, or results to --merge")

    def keep(new: list[results.Result]) -> None:
        results.keep(new, options.results)
        if options.results.resolve() == results.FILE.resolve():
            waits.keep(result.wait for result in new if result.wait)

    for file in options.merge:
        keep(results.read(file))
    for backend, name in chosen:
        folder = building.folder_of(name, backend, options.work)
        earlier = building.earlier_wait(folder)
        wait = earlier or building.build(name, backend, options, folder)
        result = measuring.measure(folder, wait, bool(earlier), options)
        keep([result])
        print(results.tables([result]), flush=True)


if __name__ == "__main__":
    main()

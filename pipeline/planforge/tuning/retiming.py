"""The finalists and the default, timed again side by side.

The search's own timings picked the finalists, so they flatter them. Only these fresh ones count.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from planforge import progress
from planforge.routes.route import Route
from planforge.search.comparison import ROUNDS, interleave
from planforge.tuning.trials.runner import Runner
from planforge.tuning.trials.workloads import Timings

_MOST_BYTES = 3 << 30  # larger engines take turns in memory too
_ROUNDS_PER_LOAD = 4


@dataclass(frozen=True)
class Retimed:
    rounds: dict[Route, list[float]]  # within a round, all routes ran the same feeds
    latency_ms: dict[Route, float]


def retime(runner: Runner, routes: Sequence[Route], seed: int) -> Retimed:
    workload, seconds = (
        runner.workload,
        (runner.timing.warmup_seconds / 16, runner.timing.seconds / 16),
    )

    def measure(group: Sequence[Route], turns: range) -> dict[Route, list[Timings]]:
        with contextlib.ExitStack() as stack:
            load, spec = runner.worker.load, runner.engines.spec
            loaded = {route: stack.enter_context(load(spec(route))) for route in group}
            for engine in loaded.values():
                engine.stage(workload.feeds)

            def one(route: Route, turn: int) -> Timings:
                timings = loaded[route].measure(workload.part(turn), *seconds, 1)
                shown.done += 1
                return timings

            return interleave(group, one, seed, turns)

    def alone(route: Route, first: int) -> list[Timings]:
        return measure([route], range(first, first + _ROUNDS_PER_LOAD))[route]

    size = sum(built.size for route in routes if (built := runner.engines.find(route)))
    step = progress.step("timing the finalists", ROUNDS * len(routes))
    with runner.worker.alone_on(runner.engines.template.device), step as shown:
        if size <= _MOST_BYTES or len(routes) == 1:
            rounds = measure(routes, range(ROUNDS))
        else:
            loads = interleave(routes, alone, seed, range(0, ROUNDS, _ROUNDS_PER_LOAD))
            rounds = {route: list(itertools.chain(*parts)) for route, parts in loads.items()}
    return Retimed(
        {route: list(map(workload.latency, each)) for route, each in rounds.items()},
        {route: workload.latency(list(itertools.chain(*each))) for route, each in rounds.items()},
    )

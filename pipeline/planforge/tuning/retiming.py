"""The finalists and the default, timed again side by side.

The search's own timings picked the finalists, so they flatter them. Only these fresh ones count.
"""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from planforge.routes.route import Route
from planforge.search.selection import ROUNDS
from planforge.tuning.trials.runner import Runner

_MOST_BYTES = 3 << 30  # larger engines take turns in memory too
_ROUNDS_PER_LOAD = 4


@dataclass(frozen=True)
class Retimed:
    rounds: dict[Route, list[float]]  # within a round, all routes ran the same feeds
    latency_ms: dict[Route, float]


def retime(runner: Runner, routes: Sequence[Route], seed: int) -> Retimed:
    """Every round visits the routes in a new order."""
    shuffler, settings, workload = random.Random(seed), runner.timing, runner.workload
    seconds = (settings.warmup_seconds / 8, settings.seconds / 8)
    rounds: dict[Route, list[float]] = {route: [] for route in routes}
    pooled: dict[Route, list[tuple[int, float]]] = {route: [] for route in routes}
    with runner.worker.alone_on(runner.engines.template.device):
        for group, turns in _loads(runner, routes, shuffler):
            with contextlib.ExitStack() as stack:
                loaded = {
                    r: stack.enter_context(runner.worker.load(runner.engines.spec(r)))
                    for r in group
                }
                for engine in loaded.values():
                    engine.stage(workload.feeds)
                for turn in turns:
                    for route in shuffler.sample(group, len(group)):
                        timings = loaded[route].measure(workload.part(turn), *seconds, passes=1)
                        rounds[route].append(workload.latency(timings))
                        pooled[route] += timings
    return Retimed(rounds, {route: workload.latency(timings) for route, timings in pooled.items()})


def _loads(
    runner: Runner, routes: Sequence[Route], shuffler: random.Random
) -> Iterator[tuple[list[Route], range]]:
    """The engines that are loaded together, and the rounds that they then run."""
    size = sum(built.size for route in routes if (built := runner.engines.find(route)))
    if size <= _MOST_BYTES or len(routes) == 1:
        yield list(routes), range(ROUNDS)
        return
    for first in range(0, ROUNDS, _ROUNDS_PER_LOAD):
        for route in shuffler.sample(list(routes), len(routes)):
            yield [route], range(first, min(first + _ROUNDS_PER_LOAD, ROUNDS))

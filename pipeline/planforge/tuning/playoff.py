"""The finalists and the default, timed again side by side.

The search's own timings picked the finalists, so they flatter them. Only these fresh ones count.
"""

import contextlib
import random
from collections.abc import Sequence
from dataclasses import dataclass

from planforge.routes.route import Route
from planforge.search.selection import ROUNDS
from planforge.trials.runner import Runner


@dataclass(frozen=True)
class Playoff:
    rounds: dict[Route, list[float]]  # within a round, all routes ran the same feeds
    latency_ms: dict[Route, float]


def retime(runner: Runner, routes: Sequence[Route], seed: int) -> Playoff:
    """Every round visits the routes in a new order."""
    shuffler, settings, workload = random.Random(seed), runner.timing, runner.workload
    rounds: dict[Route, list[float]] = {route: [] for route in routes}
    pooled: dict[Route, list[tuple[int, float]]] = {route: [] for route in routes}
    with contextlib.ExitStack() as stack:
        stack.enter_context(runner.worker.alone_on(runner.engines.template.device))
        loaded = {
            r: stack.enter_context(runner.worker.load(runner.engines.spec(r))) for r in routes
        }
        for engine in loaded.values():
            engine.stage(workload.feeds)
        for turn in range(ROUNDS):
            for route in shuffler.sample(list(routes), len(routes)):
                seconds = (settings.warmup_seconds / 8, settings.seconds / 8)
                timings = loaded[route].measure(workload.part(turn), *seconds, passes=1)
                rounds[route].append(workload.latency(timings))
                pooled[route] += timings
    return Playoff(rounds, {route: workload.latency(timings) for route, timings in pooled.items()})

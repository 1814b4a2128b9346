"""The finalists and the default, timed again side by side.

The search's own timings picked the finalists, so they flatter them. Only these fresh ones count.
"""

import contextlib
import random
import statistics
from collections.abc import Mapping, Sequence

from planforge.routes.route import Route
from planforge.search.comparison import clearly_faster
from planforge.trials import timing
from planforge.trials.runner import Runner

ROUNDS = 10


def retime(runner: Runner, routes: Sequence[Route], seed: int) -> dict[Route, list[float]]:
    """Each route's latency in each round. Every round visits them in a new order."""
    shuffler, settings = random.Random(seed), runner.timing
    rounds: dict[Route, list[float]] = {route: [] for route in routes}
    with contextlib.ExitStack() as stack:
        loaded = {
            r: stack.enter_context(runner.worker.load(runner.engines.spec(r))) for r in routes
        }
        for engine in loaded.values():
            engine.stage(runner.workload)
        for _ in range(ROUNDS):
            for route in shuffler.sample(list(routes), len(routes)):
                passes = loaded[route].measure(settings.warmup_seconds / 4, settings.seconds / 4, 1)
                rounds[route].append(timing.latency(passes))
    return rounds


def rank(
    finalists: Sequence[Route], baseline: Route, rounds: Mapping[Route, Sequence[float]]
) -> list[Route]:
    """Fastest first, except that only a route that clearly beats the baseline goes before it."""
    order = sorted(finalists, key=lambda route: statistics.median(rounds[route]))
    if baseline not in order:
        return order
    rivals = [route for route in order if route != baseline]
    ahead = [r for r in rivals if clearly_faster(rounds[baseline], rounds[r], len(rivals))]
    return [*ahead, baseline, *(route for route in rivals if route not in ahead)]

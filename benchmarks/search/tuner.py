"""The tuner's loop and playoff, with a model of the machine in place of real builds."""

import contextlib
import random
from collections.abc import Callable, Mapping

from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search import selection, strategies
from planforge.search.comparison import ROUNDS
from planforge.search.strategy import Outcome, Search

from .peer import tpe

FINALISTS = 3


def search(
    name: str, space: Space, seed: int, trials: int | None, build: Callable[[Route], Outcome]
) -> dict[Route, Outcome]:
    """Every distinct route counts against `trials`, the default and the failures included."""
    outcomes = {route: build(route) for route in dict.fromkeys((Route(), space.baseline))}
    proposals: Search = (
        tpe(space, seed) if name == "tpe" else strategies.start(name, space, seed, trials)
    )
    with contextlib.suppress(StopIteration):
        batch = next(proposals)
        while True:
            for route in batch:
                if route not in outcomes:
                    if trials is not None and len(outcomes) >= trials:
                        return outcomes
                    outcomes[route] = build(route)
            batch = proposals.send([outcomes[route] for route in batch])
    return outcomes


def ship(
    space: Space,
    outcomes: Mapping[Route, Outcome],
    latency: Callable[[Route], float],
    jitter: float,
    chance: random.Random,
    noise: float = 0.0,
) -> Route:
    """The playoff. Each timing is the engine's `latency` with `jitter` on top."""
    routes = selection.finalists(space, outcomes, FINALISTS, noise)
    timings = {
        route: [latency(route) * chance.lognormvariate(0, jitter) for _ in range(ROUNDS)]
        for route in routes
    }
    return selection.rank(routes, space.baseline, timings)[0] if routes else space.baseline

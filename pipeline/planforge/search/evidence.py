"""What `auto` has measured so far. Times are logarithms, so a difference is a relative change."""

import math
import statistics
from collections import defaultdict
from collections.abc import Generator, Iterable
from typing import TypeVar

from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search.strategy import Outcome

_T = TypeVar("_T")
Step = Generator[list[Route], list[Outcome], _T]  # a part of a search, with its result
Move = tuple[str, str]  # a knob and its new value

_ASSUMED_NOISE = 0.01
_ASSUMED_WEIGHT = 4  # in measurements


class Evidence:
    def __init__(self, space: Space, trials: int | None) -> None:
        self.space = space
        self.outcomes: dict[Route, Outcome] = {}
        self._trials = trials
        self._engines: dict[Route, object] = {}
        self._timings: dict[object, list[float]] = defaultdict(list)
        self._scatter: list[float] = []

    def measure(self, routes: Iterable[Route]) -> Step[None]:
        """Proposes the routes that are new, as one batch."""
        new = [route for route in dict.fromkeys(routes) if route not in self.outcomes]
        if not new:
            return
        outcomes = yield new
        for route, outcome in zip(new, outcomes, strict=True):
            self.outcomes[route] = outcome
            # Runtime knobs change the speed of one and the same engine.
            runtime = tuple(self.space.part(route, "runtime").items())
            self._engines[route] = (outcome.identity, runtime) if outcome.identity else route
            if outcome.latency_ms:
                self._timings[self._engines[route]].append(math.log(outcome.latency_ms))

    @property
    def trials_left(self) -> float:
        if self._trials is None:
            return math.inf
        return self._trials - len(self.outcomes) - (Route() not in self.outcomes)

    def passed(self, route: Route) -> bool:
        return self.outcomes[route].cost < math.inf

    def time(self, route: Route) -> float:
        """The mean over every route that built this engine. Infinite if it did not run."""
        if not self.outcomes[route].latency_ms:
            return math.inf
        return statistics.fmean(self._timings[self._engines[route]])

    def cost(self, route: Route) -> float:
        return self.time(route) if self.passed(route) else math.inf

    @property
    def fastest(self) -> Route:
        return min(self.outcomes, key=lambda route: (self.cost(route), len(route)))

    @property
    def noise(self) -> float:
        """The standard deviation of one trial, from equal engines and from a screen's fit."""
        repeats = [times for times in self._timings.values() if len(times) > 1]
        squares = sum((t - statistics.fmean(times)) ** 2 for times in repeats for t in times)
        squares += sum(d * d for d in self._scatter) + _ASSUMED_WEIGHT * _ASSUMED_NOISE**2
        degrees = sum(len(times) - 1 for times in repeats) + len(self._scatter) + _ASSUMED_WEIGHT
        return math.sqrt(squares / degrees)

    def add_noise(self, deviation: float, degrees: int) -> None:
        """Another estimate of the noise, which is worth so many measurements."""
        self._scatter += [deviation] * degrees

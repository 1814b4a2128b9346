"""How much faster `auto` ends on several workers, whose spare ones build what is forecast."""

import contextlib
import functools
import itertools
import random
import statistics
from collections.abc import Iterable, Iterator

from planforge.routes.route import Route
from planforge.search import strategies
from planforge.search.forecast import forecast
from planforge.search.strategy import Outcome

from .compiler import VARIANTS, Compiler
from .gains import BUILDS

WORKERS = (2, 4, 8)
_SPREAD = 0.2  # of the logarithm of a build's duration


class Pool:
    """The tuner's pool of workers, on a simulated clock. A build that has begun is not stopped."""

    def __init__(self, width: int, seed: int) -> None:
        self._width, self._seed, self._compiler = width, seed, Compiler(VARIANTS[0], seed)
        self._start = functools.partial(
            strategies.start, "auto", self._compiler.space, seed, BUILDS
        )
        self._running: dict[Route, float] = {}
        self.outcomes: dict[Route, Outcome] = {}
        self.now = 0.0

    def search(self) -> list[Route]:
        tried: dict[Route, None] = {}
        search = self._start()
        with contextlib.suppress(StopIteration):
            batch = next(search)
            while len(tried) < BUILDS:
                for position, route in enumerate(batch[: BUILDS - len(tried)]):
                    self._wait_for(route, batch[position + 1 :])
                    tried[route] = None
                if len(tried) < BUILDS:
                    batch = search.send([self.outcomes[route] for route in batch])
        return list(tried)

    def duration(self, route: Route) -> float:
        return random.Random(f"duration {self._seed} {route}").lognormvariate(0, _SPREAD)

    def _wait_for(self, route: Route, following: list[Route]) -> None:
        while route not in self.outcomes:
            expected = forecast(self._start, self._compiler.space, self.outcomes, BUILDS)
            self._begin(itertools.chain([route], following, expected))
            done = min(self._running, key=self._running.__getitem__)
            self.now = self._running.pop(done)
            self.outcomes[done] = self._compiler.build(done)

    def _begin(self, routes: Iterable[Route]) -> None:
        new = (r for r in routes if r not in self.outcomes and r not in self._running)
        for route in itertools.islice(new, self._width - len(self._running)):
            self._running[route] = self.now + self.duration(route)


def run(width: int, seed: int) -> tuple[float, float, int]:
    """The time in builds, the speed-up over building the same routes in turn, and the waste."""
    pool = Pool(width, seed)
    tried = pool.search()
    speedup = sum(map(pool.duration, tried)) / pool.now
    return pool.now, speedup, len(pool.outcomes) - len(tried)


def report(seeds: range) -> Iterator[str]:
    yield f"Simulated: `auto` on the standard case, with a budget of {BUILDS}. Means.\n"
    yield "| Workers | Seeds | Time, in builds | Speed-up | Builds in vain |"
    yield "|---" * 5 + "|"
    for width in WORKERS:
        runs = [run(width, seed) for seed in seeds]
        took, speedup, wasted = map(statistics.fmean, zip(*runs, strict=True))
        figures = f"{took:.0f} | {speedup:.1f}x | {wasted:.0f}"
        yield f"| {width} | {len(seeds)} | {figures} |"

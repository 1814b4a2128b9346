"""What a strategy will probably propose next, for workers that would otherwise wait.

A second copy of the strategy hears the real outcomes where there are any, and guesses elsewhere.
The real search never hears a guess, so a wrong one costs only idle time.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search.evidence import Move
from planforge.search.strategy import Outcome, Search

_NO_GAIN = 1.001
_GAIN = 0.9
_MOST_EFFECTS = 12
_LEAST_EFFECT = 0.02  # on the logarithm of the time


def forecast(
    start: Callable[[], Search], space: Space, known: Mapping[Route, Outcome], most: int | None
) -> Iterator[Route]:
    """The routes that are not `known`, in order, among the first `most` that it would try."""
    search, heard = start(), dict(known)
    effects = functools.cache(lambda: _effects(known))
    tried = {Route(), space.baseline}
    with contextlib.suppress(StopIteration):
        batch = next(search)
        while True:
            for route in batch:
                tried.add(route)
                if most is not None and len(tried) > most:
                    return
                if route not in heard:
                    yield route
                    heard[route] = _guess(space, route, heard, effects())
            batch = search.send([heard[route] for route in batch])


def _effects(known: Mapping[Route, Outcome]) -> dict[Move, float]:
    """The few changes that explain the times so far, picked one by one (matching pursuit)."""
    timed = {route: o.latency_ms for route, o in known.items() if o.latency_ms}
    moves = sorted({move for route in timed for move in route.items()})
    if len(timed) < 3 or not moves:
        return {}
    rows = (set(route.items()) for route in timed)
    has = np.array([[move in row for move in moves] for row in rows], float)
    has -= has.mean(0)
    times = np.log(list(timed.values()))
    left = times = times - times.mean()
    chosen: list[int] = []
    sizes, unexplained = np.zeros(0), has
    for _ in range(min(_MOST_EFFECTS, len(timed) // 2)):
        scores = np.abs(left @ unexplained) / (np.linalg.norm(unexplained, axis=0) + 1e-6)
        if scores.max() < _LEAST_EFFECT:
            break
        chosen.append(int(scores.argmax()))
        inverse = np.linalg.pinv(has[:, chosen])
        sizes = inverse @ times
        left, unexplained = times - has[:, chosen] @ sizes, has - has[:, chosen] @ (inverse @ has)
    return {moves[index]: float(size) for index, size in zip(chosen, sizes, strict=True)}


def _guess(
    space: Space, route: Route, heard: Mapping[Route, Outcome], effects: Mapping[Move, float]
) -> Outcome:
    """The first guess helps. Any other route is like the most similar, but for known effects."""
    timed = [other for other, outcome in heard.items() if outcome.cost < math.inf]
    if not timed:
        return Outcome("passed", 1.0)
    if route == space.first_guess:
        return Outcome("passed", _GAIN * min(heard[other].cost for other in timed))
    own = set(route.items())
    nearest = min(timed, key=lambda other: (len(own ^ set(other.items())), -heard[other].cost))
    gained, lost = (sum(effects.get(move, 0) for move in r.items()) for r in (route, nearest))
    return Outcome("passed", heard[nearest].cost * math.exp(gained - lost) * _NO_GAIN)

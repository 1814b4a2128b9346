"""What a strategy will probably propose next, for workers that would otherwise wait.

A second copy of the strategy hears the real outcomes where there are any, and guesses elsewhere.
The real search never hears a guess, so a wrong one costs only idle time.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search.strategy import Outcome, Search

_NO_GAIN = 1.001
_GAIN = 0.9


def forecast(
    start: Callable[[], Search], space: Space, known: Mapping[Route, Outcome], most: int | None
) -> Iterator[Route]:
    """The routes that are not `known`, in order, among the first `most` that it would try."""
    search, heard = start(), dict(known)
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
                    heard[route] = _guess(space, route, heard)
            batch = search.send([heard[route] for route in batch])


def _guess(space: Space, route: Route, heard: Mapping[Route, Outcome]) -> Outcome:
    """The first guess helps. Any other route is like the most similar one, as most changes are."""
    timed = [other for other, outcome in heard.items() if outcome.cost < float("inf")]
    if not timed:
        return Outcome("passed", 1.0)
    if route == space.first_guess:
        return Outcome("passed", _GAIN * min(heard[other].cost for other in timed))
    own = set(route.items())
    nearest = min(timed, key=lambda other: (len(own ^ set(other.items())), -heard[other].cost))
    return Outcome("passed", heard[nearest].cost * _NO_GAIN)

"""One knob at a time, keeping each change that helps."""

from planforge.routes.space import Space
from planforge.search.strategy import Search

_MARGIN = 0.98
_ORDER = {"graph": 0, "runtime": 1, "builder": 2, "compiler": 3}


def search(space: Space) -> Search:
    # Some knobs pay only together: without a CUDA graph, launches can hide all that FP16 gains.
    best, guess = space.baseline, space.first_guess
    outcome, guessed = yield [best, guess]
    if guessed.cost < outcome.cost:
        best, outcome = guess, guessed
    for axis in sorted(space.axes.values(), key=lambda axis: _ORDER[axis.knob.layer]):
        routes = [space.change(best, {axis.name: value}) for value in axis.values]
        outcomes = yield routes
        for route, tried in zip(routes, outcomes, strict=True):
            if tried.cost < outcome.cost * _MARGIN:
                best, outcome = route, tried

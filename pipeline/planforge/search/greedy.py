"""One knob at a time, keeping each change that helps."""

from planforge.routes.space import Space
from planforge.search.strategy import Search

_MARGIN = 0.98
_ORDER = {"graph": 0, "runtime": 1, "builder": 2, "compiler": 3}


def search(space: Space) -> Search:
    best = space.baseline
    [outcome] = yield [best]
    # Precision moves latency most, and runtime knobs cost no build.
    for axis in sorted(space.axes.values(), key=lambda axis: _ORDER[axis.knob.layer]):
        routes = [space.change(best, {axis.name: value}) for value in axis.alternatives]
        outcomes = yield routes
        for route, tried in zip(routes, outcomes, strict=True):
            if tried.cost < outcome.cost * _MARGIN:
                best, outcome = route, tried

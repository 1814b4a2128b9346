"""Invented spaces, and the tuner's side of the search contract."""

import contextlib

from planforge.routes.knob import Knob
from planforge.routes.route import Route
from planforge.routes.space import Axis
from planforge.search.strategies import start


def axis(name, layer="builder", values=("off", "on"), guess=None, when=None, ladder=False):
    knob = Knob(name, layer, values[0], values, "")
    return Axis(knob, values, values[0], guess or values[0], when or {}, ladder)


def drive(name, space, build, seed=0, trials=None, warm_start=()):
    """The outcome of each distinct route, in the order in which they were built."""
    outcomes = {route: build(route) for route in dict.fromkeys((Route(), space.baseline))}
    search = start(name, space, seed, trials, warm_start)
    with contextlib.suppress(StopIteration):
        batch = next(search)
        while True:
            for route in batch:
                assert space.allows(route)
                if route not in outcomes:
                    if len(outcomes) == trials:
                        return outcomes
                    outcomes[route] = build(route)
            batch = search.send([outcomes[route] for route in batch])
    return outcomes


def fastest(outcomes):
    return min(outcomes, key=lambda route: (outcomes[route].cost, len(route)))

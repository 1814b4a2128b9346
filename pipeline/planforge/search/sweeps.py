"""Searches with a set order: trtexec's four, and random sampling."""

import itertools
import random
from collections.abc import Generator, Iterable

from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search.strategy import Outcome, Search

_BATCH = 128
_MIXED_KNOBS, _MIXED_FAST_KNOBS = 10, 7  # trtexec's caps
_REPEATS = 2000  # after so many known routes in a row, sampling has all but exhausted the space


def full(space: Space) -> Search:
    yield from _in_batches(space.routes())


def fast(space: Space) -> Search:
    yield from _positives(space)


def mixed(space: Space) -> Search:
    positives = yield from _positives(space)
    chosen = list(positives)[:_MIXED_KNOBS]
    if len(chosen) > 1:
        lists = {name: axis.values for name, axis in space.axes.items() if name in chosen}
        product = itertools.product(*lists.values())
        yield from _in_batches(space.route(dict(zip(lists, row, strict=True))) for row in product)


def mixed_fast(space: Space) -> Search:
    positives = yield from _positives(space)
    chosen = list(positives.items())[:_MIXED_FAST_KNOBS]
    masks = (mask for mask in itertools.product((1, 0), repeat=len(chosen)) if sum(mask) > 1)
    yield from _in_batches(space.route(dict(itertools.compress(chosen, mask))) for mask in masks)


def sample(space: Space, seed: int) -> Search:
    def draws() -> Iterable[Route]:
        chooser, seen, repeats = random.Random(seed), set(), 0
        while repeats < _REPEATS:
            route = space.route({n: chooser.choice(axis.choices) for n, axis in space.axes.items()})
            repeats = repeats + 1 if route in seen else 0
            if not repeats:
                seen.add(route)
                yield route

    yield from _in_batches(draws())


def _positives(space: Space) -> Generator[list[Route], list[Outcome], dict[str, str]]:
    """One change at a time. Returns the best value of each knob that helped, fastest first."""
    changes = [
        (position, axis.name, value)
        for position, axis in reversed(list(enumerate(space.axes.values())))
        for value in axis.alternatives
    ]
    routes = [space.route({name: value}) for _, name, value in changes]
    baseline, *outcomes = yield [space.baseline, *routes]
    positives: dict[str, str] = {}
    if baseline.status == "passed":
        costs = (outcome.cost for outcome in outcomes)
        for cost, (_, name, value) in sorted(zip(costs, changes, strict=True)):
            if cost < baseline.cost:
                positives.setdefault(name, value)
    return positives


def _in_batches(routes: Iterable[Route]) -> Search:
    remaining = iter(routes)
    while batch := list(itertools.islice(remaining, _BATCH)):
        yield batch

"""Local search over the few knobs that deserve a trial each."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence

from planforge.routes.route import Route
from planforge.routes.space import Axis
from planforge.search import rung_search
from planforge.search.evidence import Evidence, Move, Step
from planforge.search.pruning import prune

_HARMLESS = 0.05  # a knob that costs less than this alone may still pay in company
_PAIRS = 48
_PAIR_BATCH = 4


def better(evidence: Evidence, best: Route, rivals: Iterable[Route]) -> Route:
    """A route pays a toll for each knob that it adds, so one that gains nothing stays out."""
    toll = evidence.noise / 2

    def charged(route: Route) -> float:
        return evidence.cost(route) + toll * math.log2(1 + len(route)) + toll * (route != best) / 4

    return min((best, *rivals), key=charged)


def moves(evidence: Evidence, route: Route, names: Collection[str]) -> list[Move]:
    """From a route that passes, none that could only make it more accurate than it need be."""
    passes, found = route in evidence.outcomes and evidence.passed(route), []
    for axis in evidence.space.active(route):
        if axis.name in names and not (passes and axis.remedy):
            current, values = route.get(axis.name, axis.knob.default), axis.choices
            if passes and axis.ladder and current in values:
                values = values[: values.index(current) + 2]  # a small layer can be faster high
            if passes and axis.speeds and evidence.space.brief:
                values = tuple(v for v in values if axis.speeds[v] > axis.speeds[current])
            found += [(axis.name, value) for value in values if value != current]
    return found


def sweep(evidence: Evidence, best: Route, names: Collection[str]) -> Step[Route]:
    """Each knob in turn, keeping what helps. Then the harmless ones, all at once."""
    space = evidence.space
    harmless: dict[str, str] = {}
    for axis, values in _turns([space.axes[name] for name in names], best):
        if axis.ladder:
            settled = yield from rung_search.settle(evidence, best, descend=not space.brief)
            best = better(evidence, best, [settled])
            continue
        options = moves(evidence, best, [axis.name])
        tried = {value: space.step(best, {n: value}) for n, value in options if value in values}
        yield from evidence.measure(tried.values())
        before = best
        for route in sorted(tried.values(), key=evidence.time):
            if axis.knob.layer == "graph" and not space.brief:
                route = yield from rung_search.recover(evidence, route, axis.name)
            else:
                route = yield from rung_search.settle(evidence, route, descend=False)
            best = better(evidence, best, [route])
        if tried and best == before and axis.knob.layer != "graph":
            value = min(tried, key=lambda value: evidence.cost(tried[value]))
            if (
                value != axis.start
                and evidence.cost(tried[value]) < evidence.cost(best) + _HARMLESS
            ):
                harmless[axis.name] = value
    together = space.step(best, harmless)
    yield from evidence.measure([together])
    if better(evidence, best, [together]) == best:
        return best
    return (yield from prune(evidence, together, set(space.axes) - set(harmless)))


def pairs(evidence: Evidence, best: Route, names: Collection[str]) -> Step[Route]:
    """Two changes at once, the most promising first, until a pair helps."""
    space = evidence.space
    singles = {move: space.step(best, dict([move])) for move in moves(evidence, best, names)}
    yield from evidence.measure(singles.values())
    level = evidence.time(best) if evidence.passed(best) else 0.0

    def handicap(move: Move) -> float:
        route = singles.get(move, best)  # the second change may apply only after the first
        if not evidence.passed(route):
            return 0.2 if evidence.time(route) < level else 1.0
        return max(0.0, evidence.time(route) - level)

    promise = {
        space.step(route, dict([second])): handicap(first) + handicap(second)
        for first, route in singles.items()
        for second in moves(evidence, route, names)
        if second[0] != first[0] and not space.axes[second[0]].ladder
    }
    untried = (r for r in sorted(promise, key=promise.__getitem__) if r not in evidence.outcomes)
    queue = itertools.islice(untried, _PAIRS)
    found = better(evidence, best, (route for route in promise if route in evidence.outcomes))
    while found == best and (batch := list(itertools.islice(queue, _PAIR_BATCH))):
        yield from evidence.measure(batch)
        for route in batch:
            route = yield from rung_search.settle(evidence, route, descend=False)
            found = better(evidence, found, [route])
    return found


def _turns(axes: Sequence[Axis], best: Route) -> list[tuple[Axis, Sequence[str]]]:
    """The values to try, the likeliest gains first, as a budget may end after a few slow builds."""
    turns: list[tuple[int, Axis, Sequence[str]]] = []
    for axis in axes:
        current = best.get(axis.name, axis.knob.default)
        if axis.speeds:
            slower = [v for v in axis.choices if axis.speeds[v] < axis.speeds[current]]
            turns += [(1, axis, [v for v in axis.choices if v not in slower]), (5, axis, slower)]
        else:
            turns.append((_urgency(axis, current), axis, axis.choices))
    return [(axis, values) for _, axis, values in sorted(turns, key=lambda turn: turn[0])]


def _urgency(axis: Axis, current: str) -> int:
    """Runtime knobs go first, since launch overhead can hide all that a graph knob gains.

    A knob that already has the value that is usually best is doubted last.
    """
    if axis.knob.layer == "graph":
        return 4 if current == axis.guess != axis.knob.default and not axis.ladder else 1
    if current == axis.guess != axis.start:
        return 4
    if axis.knob.layer == "runtime":
        return 0
    return 2 if axis.guess != axis.start else 3

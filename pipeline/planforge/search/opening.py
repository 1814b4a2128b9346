"""How `auto` begins: the best guess, repaired if need be. In a brief space, little else follows."""

import math
from collections.abc import Callable, Sequence

from planforge.routes.route import Route
from planforge.routes.space import Axis
from planforge.search import descent, rung_search
from planforge.search.evidence import Evidence, Step

_WARM_ROUTES = 3
# Over the plain route. Rewrites alone gain less, where a lower precision is the guess.
_FAR_AHEAD = math.log(1.3)
_CLEAR = 2.0  # standard deviations of one trial


def best_guess(evidence: Evidence, warm_start: Sequence[Route]) -> Step[Route]:
    space = evidence.space
    # An earlier release may have had other knobs and values. What still exists is kept.
    warm = list(dict.fromkeys(space.change(route, {}) for route in warm_start))[:_WARM_ROUTES]
    guess, safe = space.first_guess, space.change(space.plain or space.baseline, {})
    usual = guess
    if space.plain and not _same_precision(evidence, safe, guess):
        usual = space.step(guess, {name: space.values(safe)[name] for name in _switches(evidence)})
        yield from evidence.measure([*warm, guess])
        yield from evidence.measure([safe] if evidence.passed(guess) else [])
        if evidence.passed(guess) and evidence.time(guess) + _FAR_AHEAD < evidence.time(safe):
            return descent.better(evidence, guess, [*warm, safe])
        yield from evidence.measure([usual])
    bold = [guess] if guess != usual and (evidence.passed(guess) or evidence.passed(usual)) else []
    guess = usual
    openings = [*warm, *bold, guess]
    yield from evidence.measure([*openings, safe])
    if not (space.brief and evidence.passed(safe)):
        yield from evidence.measure([space.baseline])
        safe = safe if evidence.passed(safe) else space.baseline
    if evidence.passed(safe) and evidence.time(guess) == math.inf:
        openings[-1] = yield from _salvage(evidence, safe, lambda r: evidence.time(r) < math.inf)
    has_no_rungs = not any(axis.ladder for axis in space.active(openings[-1]))
    # A longer search tries each knob by itself anyway.
    is_worth_it = safe != space.baseline or (space.brief and has_no_rungs and evidence.passed(safe))
    only_rewrites = is_worth_it and _same_precision(evidence, safe, openings[-1])
    if only_rewrites and not evidence.passed(openings[-1]):
        openings[-1] = yield from _salvage(evidence, safe, evidence.passed)
    best = descent.better(evidence, safe, openings)
    for route in sorted(openings, key=evidence.time):
        route = yield from rung_search.settle(evidence, route, descend=False)
        best = descent.better(evidence, best, [route])
    if best == space.baseline and evidence.outcomes[openings[-1]].status == "inaccurate":
        # Rescuing that precision can take the whole budget, so the guess's other knobs go first.
        rest = space.step(openings[-1], {n: space.axes[n].start for n in _switches(evidence)})
        yield from evidence.measure([rest])
        best = descent.better(evidence, best, [rest])
    return best


def follow_up(evidence: Evidence, best: Route) -> Step[None]:
    """One pass over the knobs that have no usual answer. The guesses stand unless they lost."""
    space = evidence.space
    guess = space.first_guess
    guesses = [guess]
    for name in space.doubted:
        # A guess that lost may have done so by this knob alone.
        source = best if space.values(best)[name] == space.axes[name].guess else guess
        if evidence.passed(source):
            without = space.step(source, {name: space.axes[name].start})
            yield from evidence.measure([without])
            without = yield from rung_search.settle(evidence, without, descend=False)
            best = descent.better(evidence, best, [without])
            guesses.append(without)
    values = space.values(best)
    lost = evidence.passed(guess) and (
        min(map(evidence.cost, guesses)) > evidence.cost(best) + _CLEAR * evidence.noise
    )

    def is_open(axis: Axis) -> bool:
        if axis.name in _switches(evidence) or axis.guess == axis.start:
            return not axis.seldom_pays
        return lost and values[axis.name] != axis.guess

    yield from descent.sweep(evidence, best, [a.name for a in space.axes.values() if is_open(a)])


def _switches(evidence: Evidence) -> set[str]:
    """The knobs that choose a ladder."""
    return {name for axis in evidence.space.axes.values() if axis.ladder for name in axis.when}


def _same_precision(evidence: Evidence, one: Route, other: Route) -> bool:
    return all(one.get(name) == other.get(name) for name in _switches(evidence))


def _salvage(evidence: Evidence, route: Route, works: Callable[[Route], bool]) -> Step[Route]:
    """As much of the first guess as works on top of `route`, found by halving."""
    space = evidence.space
    guessed = [axis for axis in space.active(route) if axis.guess != space.values(route)[axis.name]]
    # What fails is most often a CUDA graph, and the engine can be tried without it as it is.
    queue = [[a for a in guessed if (a.knob.layer == "runtime") == last] for last in (True, False)]
    while queue:
        axes = queue.pop()
        larger = space.step(route, {axis.name: axis.guess for axis in axes})
        yield from evidence.measure([larger])
        if works(larger):
            route = larger
        elif len(axes) > 1:
            queue += [axes[len(axes) // 2 :], axes[: len(axes) // 2]]
    return route

"""The default search: the best guess, the weighty knobs singly, and the many others together."""

import random
from collections.abc import Sequence

from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search import descent, opening
from planforge.search.evidence import Evidence, Step
from planforge.search.screening import screen
from planforge.search.strategy import Search

_FEW = 16  # up to this many alternatives, a layer's knobs get a trial each
_ROUNDS = 6  # bounds a search that noise keeps going
_RESTARTS = 2
_FAR = 0.75  # the chance that a restart makes each possible change


def search(space: Space, seed: int, trials: int | None, warm_start: Sequence[Route]) -> Search:
    evidence = Evidence(space, trials)
    best = yield from opening.best_guess(evidence, warm_start)
    if space.brief:
        yield from opening.follow_up(evidence, best)
        return
    single, grouped = _divide(space)
    best = yield from descent.sweep(evidence, best, single)
    shuffler = random.Random(seed)
    if grouped and evidence.passed(best):
        best = yield from screen(evidence, best, grouped, shuffler.getrandbits(64))
        # Builder knobs interact too strongly to be judged in groups alone, and a knob with a
        # condition may not have applied.
        axes = (space.axes[name] for name in grouped)
        single += [axis.name for axis in axes if axis.knob.layer == "builder" or axis.when]
    else:
        single += grouped  # with no route that passes, a group's failure says nothing
    best = yield from _polish(evidence, best, single)
    for _ in range(_RESTARTS):
        rival = yield from _restart(evidence, best, single, shuffler)
        if descent.better(evidence, best, [rival]) != best:
            best = yield from _polish(evidence, rival, single)


def _polish(evidence: Evidence, best: Route, names: Sequence[str]) -> Step[Route]:
    """Until neither one change nor two help."""
    for _ in range(_ROUNDS):
        before = best
        best = yield from descent.sweep(evidence, best, names)
        if best == before:
            best = yield from descent.pairs(evidence, best, names)
        if best == before:
            break
    return best


def _restart(
    evidence: Evidence, best: Route, names: Sequence[str], shuffler: random.Random
) -> Step[Route]:
    """Descends from the far side of the space, where a better route may lie beyond a ridge."""
    space = evidence.space
    options = descent.moves(evidence, best, [n for n in names if not space.axes[n].ladder])
    shuffler.shuffle(options)
    far = space.step(best, dict(move for move in options if shuffler.random() < _FAR))
    yield from evidence.measure([far])
    return (yield from descent.sweep(evidence, far, names))


def screens(space: Space) -> bool:
    """Whether it deals some of the knobs at random, several to a build."""
    return not space.brief and bool(_divide(space)[1])


def _divide(space: Space) -> tuple[list[str], list[str]]:
    """The knobs that are tried singly, and those that are screened in groups."""
    axes = [axis for axis in space.axes.values() if len(axis.choices) > 1]
    single = [a for a in axes if a.knob.layer in ("graph", "runtime") or a.ladder]
    for layer in ("builder", "compiler"):
        own = [axis for axis in axes if axis.knob.layer == layer and not axis.ladder]
        if sum(len(axis.alternatives) for axis in own) <= _FEW:
            single += own
    names = [axis.name for axis in single]
    return names, [axis.name for axis in axes if axis.name not in names]

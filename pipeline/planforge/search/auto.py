"""The default search: the best guess, the weighty knobs singly, and the many others in groups."""

import math
import random
from collections.abc import Sequence

from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search import descent, opening
from planforge.search.evidence import Evidence, Move, Step
from planforge.search.group_testing import Screen, deal
from planforge.search.pruning import prune
from planforge.search.strategy import Search

_FEW = 16  # up to this many alternatives, a layer's knobs get a trial each
_ROUNDS = 6  # bounds a search that noise keeps going
_RESTARTS = 2
_FAR = 0.75  # the chance that a restart makes each possible change
_CLEAR = 3.0  # standard deviations of one trial


def search(space: Space, seed: int, trials: int | None, warm_start: Sequence[Route]) -> Search:
    evidence = Evidence(space, trials)
    best = yield from opening.best_guess(evidence, warm_start)
    if space.brief:
        yield from opening.follow_up(evidence, best)
        return
    single, grouped = _divide(evidence)
    best = yield from descent.sweep(evidence, best, single)
    shuffler = random.Random(seed)
    if grouped and evidence.passed(best):
        best = yield from _screen(evidence, best, grouped, shuffler)
        # Builder knobs interact too strongly to be judged in groups alone.
        single += [name for name in grouped if space.axes[name].knob.layer == "builder"]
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


def _divide(evidence: Evidence) -> tuple[list[str], list[str]]:
    """The knobs that are tried singly, and those that are screened in groups."""
    axes = [axis for axis in evidence.space.axes.values() if len(axis.choices) > 1]
    single = [a for a in axes if a.knob.layer in ("graph", "runtime") or a.ladder]
    for layer in ("builder", "compiler"):
        own = [axis for axis in axes if axis.knob.layer == layer and not axis.ladder]
        if sum(len(axis.alternatives) for axis in own) <= _FEW:
            single += own
    names = [axis.name for axis in single]
    return names, [axis.name for axis in axes if axis.name not in names]


def _screen(
    evidence: Evidence, best: Route, names: Sequence[str], shuffler: random.Random
) -> Step[Route]:
    """Several passes, each dealt anew, so that effects which hid each other come apart."""
    harmful: set[Move] = set()
    inert: set[Move] = set()
    needed = set(evidence.space.axes) - set(names)
    many = math.isqrt(len(descent.moves(evidence, best, names))) + 1
    # One group of all that is left finds the knobs that pay only together.
    for count in (many, 1, many // 3, many // 2, many):
        moves = [
            (name, value)
            for name, value in descent.moves(evidence, best, names)
            if (name, value) not in harmful
            and (count == 1 or (name, value) not in inert)
            and not (name in needed and value == evidence.space.axes[name].start)
        ]
        if not moves:
            continue
        shuffler.shuffle(moves)
        screen = Screen(evidence, best)
        affordable = max(1, int(min(count, evidence.trials_left * 2 / 3)))
        combined = yield from screen.run(deal(moves, affordable))
        harmful |= screen.harmful
        inert |= screen.inert
        if evidence.cost(combined) < evidence.cost(best) + evidence.noise:
            needed |= {name for name in names if combined.get(name) != best.get(name)}
            best = combined
        # Halving loses a gain that takes two knobs. A larger route still has it.
        if evidence.cost(evidence.fastest) < evidence.cost(best) - _CLEAR * evidence.noise:
            best = yield from prune(evidence, evidence.fastest, needed & set(best))
            needed |= set(best)
    return (yield from prune(evidence, best, set(evidence.space.axes) - set(names)))

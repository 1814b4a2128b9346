"""Screening: many knobs in each build, and every build read together with all the others."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from planforge.routes.route import Route
from planforge.search import descent
from planforge.search.beliefs import Beliefs
from planforge.search.effects import Floats
from planforge.search.evidence import Evidence, Move, Step
from planforge.search.probes import Probes
from planforge.search.pruning import prune
from planforge.search.strategy import Outcome

_BATCH = 4  # builds between two fits
_SCARCE = 24  # with no more trials than this, each outcome is worth waiting for
_MOST = 10  # builds, times the square root of the moves. It bounds a screen that noise keeps going
# These three are in standard deviations of one trial.
_SETTLED = 1.0  # when any set's time is known this well, a build teaches too little
_CLEAR = 2.0  # a gain that is worth a build of its own
_TOLLS = (0.02, 0.02, 0.1, 0.3)  # the first keeps any move that leans towards a gain

_Set = bytes  # a zero or a one for each move
# A forecast replays the whole search before each trial, and should not pay for its fits again.
_remembered = functools.lru_cache(maxsize=1024)


@dataclass(frozen=True)
class _Builds:
    """All that a fit depends on."""

    moves: tuple[Move, ...]
    added: tuple[int, ...]  # the changed knobs that each move adds: -1 if it undoes a change
    sets: tuple[_Set, ...]
    outcomes: tuple[Outcome, ...]
    noise: float

    def fit(self) -> Beliefs:
        return Beliefs(self.moves, _rows(self.sets), self.outcomes, self.noise)

    def tolls(self, toll: float) -> Floats:
        return np.array(self.added, np.float64) * (toll * self.noise)


def screen(evidence: Evidence, base: Route, names: Sequence[str], seed: int) -> Step[Route]:
    """Returns `base`, which has passed, with the changes to these knobs that help."""
    if not (moves := descent.moves(evidence, base, names)):
        return base
    screening = _Screening(evidence, base, moves)
    yield from screening.explore(seed)
    routes = yield from screening.conclude()
    best = descent.better(evidence, base, routes)
    # The fit misses a gain that takes several knobs. A larger route still has it.
    if evidence.cost(evidence.fastest) < evidence.cost(routes[-1]) - 2 * _CLEAR * evidence.noise:
        larger = descent.better(evidence, best, [evidence.fastest])
        return (yield from prune(evidence, larger, set(evidence.space.axes) - set(names)))
    return best


class _Screening:
    def __init__(self, evidence: Evidence, base: Route, moves: Sequence[Move]) -> None:
        self._evidence, self._base = evidence, base
        axes, values = evidence.space.axes, evidence.space.values(base)
        added = ((values[n] == axes[n].start) - (value == axes[n].start) for n, value in moves)
        nothing, outcome = bytes(len(moves)), evidence.outcomes[base]
        self._builds = _Builds(tuple(moves), tuple(added), (nothing,), (outcome,), evidence.noise)
        self._routes = {nothing: base}

    def explore(self, seed: int) -> Step[None]:
        """A batch is chosen without the outcomes of the one before, so the two can overlap."""
        evidence, heard = self._evidence, self._builds
        overlap = evidence.trials_left > _SCARCE
        reserve = int(min(len(_TOLLS), 1 + evidence.trials_left / 10))
        longest = max(Counter(name for name, _ in heard.moves).values())
        for turn in range((_MOST * math.isqrt(len(heard.moves)) + longest) // _BATCH):
            count = int(min(_BATCH, evidence.trials_left - reserve))
            unheard = self._builds.sets[len(heard.sets) :]
            batch = _next_batch(heard, unheard, count, (seed, turn)) if count > 0 else ()
            if not batch and heard is self._builds:
                break
            before = self._builds
            yield from self._build(batch)
            heard = before if overlap else self._builds
        noise, harmless = _summary(self._builds)
        evidence.add_noise(noise, len(self._builds.sets) // 2)
        # All that does no harm, at once, shows the knobs that pay only together.
        yield from self._build([harmless])

    def conclude(self) -> Step[list[Route]]:
        """The best set, with ever fewer of the doubtful moves. Each build corrects the next."""
        routes = []
        for toll in _TOLLS:
            chosen = _best(self._builds, toll)
            yield from self._build([chosen])
            routes.append(self._routes[chosen])
        return routes

    def _build(self, sets: Iterable[_Set]) -> Step[None]:
        evidence, builds, new = self._evidence, self._builds, {}
        known = set(self._routes.values())
        for chosen in sets:
            changes = dict(itertools.compress(builds.moves, chosen))
            route = self._routes[chosen] = evidence.space.step(self._base, changes)
            if route not in known:
                new[route] = chosen
        if new:
            yield from evidence.measure(new)
            self._builds = replace(
                builds,
                sets=(*builds.sets, *new.values()),
                outcomes=(*builds.outcomes, *(evidence.outcomes[route] for route in new)),
                noise=evidence.noise,
            )


@_remembered
def _next_batch(
    heard: _Builds, unheard: tuple[_Set, ...], count: int, seed: tuple[int, int]
) -> tuple[_Set, ...]:
    """Empty when there is too little left to learn."""
    beliefs, chance = heard.fit(), np.random.default_rng(seed)
    probes, batch = Probes(beliefs), []
    under_way = _rows([*heard.sets, *unheard])[len(heard.sets) :]
    for row in under_way:
        probes.expect(row)
    promised = beliefs.gain(under_way).max(initial=beliefs.secured)
    # A search may be stopped at any trial, so each clear gain is built at once.
    best = beliefs.best(heard.tolls(_TOLLS[0]))
    if beliefs.gain(best) > promised + _CLEAR * heard.noise:
        batch.append(best)
        probes.expect(best)
    for _ in range(count - len(batch)):
        row, doubt = probes.choose(chance)
        if doubt < (_SETTLED * heard.noise) ** 2 and not (batch or probes.untried.any()):
            break
        batch.append(row)
        probes.expect(row)
    return tuple(map(_packed, batch))


@_remembered
def _summary(builds: _Builds) -> tuple[float, _Set]:
    """The noise that the fit leaves, and the moves that do no harm."""
    beliefs = builds.fit()
    return beliefs.effects.noise, _packed(beliefs.best(np.full(beliefs.size, -builds.noise)))


@_remembered
def _best(builds: _Builds, toll: float) -> _Set:
    return _packed(builds.fit().best(builds.tolls(toll)))


def _packed(row: Floats) -> _Set:
    return row.astype(np.uint8).tobytes()


def _rows(sets: Sequence[_Set]) -> Floats:
    return np.array([np.frombuffer(chosen, np.uint8) for chosen in sets], float)

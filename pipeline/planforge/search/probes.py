"""Choosing the sets of moves whose builds would teach the most."""

import numpy as np

from planforge.search.beliefs import FAULTY, Beliefs
from planforge.search.effects import Floats

_CANDIDATES = 16
_CLIMBS = 3
# The hazard that one build may take on. An inaccurate engine is still timed, so it may take more.
_CRASH = 0.35
_INACCURACY = 0.6
_SAFE = 1e-3
_SHARED = 3  # a risk that an unfinished build takes too counts this many times


class Probes:
    """What a build teaches does not depend on its time, so several can be chosen in a row."""

    def __init__(self, beliefs: Beliefs) -> None:
        self._beliefs = beliefs
        self._covariance = beliefs.effects.covariance / beliefs.effects.noise**2
        self._crash, self._inaccuracy = beliefs.crash_hazards, beliefs.accuracy_hazards
        self.untried = beliefs.untried

    def expect(self, moves: Floats) -> None:
        """This set is being built, so the next should answer something else."""
        terms = self._beliefs.terms(moves)
        told = self._covariance @ terms
        self._covariance -= np.outer(told, told / (told @ terms + 1))
        self.untried = self.untried & (moves == 0)
        self._crash, self._inaccuracy = (
            np.where(moves * hazards > _SAFE, hazards * _SHARED, hazards)
            for hazards in (self._crash, self._inaccuracy)
        )

    def choose(self, chance: np.random.Generator) -> tuple[Floats, float]:
        """A set whose time is hard to predict, and the variance of that prediction."""
        beliefs, size = self._beliefs, self._beliefs.size
        sets = (chance.random((_CANDIDATES, size)) < 0.5).astype(np.float64)
        own = self._covariance.diagonal()[:size]
        for _ in range(_CLIMBS):
            shared = beliefs.terms(sets) @ self._covariance[:, :size] - sets * own
            sets = np.where(chance.random(sets.shape) < 0.5, 2 * shared + own > 0, sets)
        sets = beliefs.one_value_each(sets, chance.random(sets.shape) + self.untried)
        sets = _thin(sets, self._crash, _CRASH, chance)
        sets = _thin(sets, self._inaccuracy, _INACCURACY, chance)
        terms = beliefs.terms(sets)
        doubts = ((terms @ self._covariance) * terms).sum(1)
        best = (np.log1p(doubts) * np.exp(-sets @ self._crash / 2)).round(6).argmax()
        return sets[best], doubts[best] * beliefs.effects.noise**2


def _thin(sets: Floats, hazards: Floats, most: float, chance: np.random.Generator) -> Floats:
    """Drops moves at random, the riskier sooner, until the hazard of each set is about `most`."""
    risky = chance.random(sets.shape) * (hazards > _SAFE) * np.minimum(hazards, FAULTY)
    order = np.argsort(risky + (hazards > FAULTY), kind="stable")
    totals = np.take_along_axis(sets * hazards, order, 1).cumsum(1) - hazards[order] / 2
    return sets * (np.take_along_axis(totals, order.argsort(1), 1) < most)

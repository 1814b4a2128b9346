"""What the builds so far say about many moves, and which set of them is best.

A set of moves is a row of zeros and ones.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from planforge.search import effects, failure_risk
from planforge.search.effects import Floats
from planforge.search.evidence import Move
from planforge.search.strategy import CLEARLY_SLOWER, Outcome

_PAIRED = 12  # so many of the moves that most likely matter may also interact
_PAIR_ODDS = 0.05  # of a pair having an effect, against those of one move
_INERT_ODDS = 0.01  # the same for a move that has left an engine as it was
FAULTY = 1.0  # from this hazard on, a move more likely fails a build than not


class Beliefs:
    def __init__(
        self, moves: Sequence[Move], sets: Floats, outcomes: Sequence[Outcome], noise: float
    ) -> None:
        """The values of one knob are next to each other in `moves`. One build has passed."""
        self.size = len(moves)
        self._counts = np.array([*Counter(name for name, _ in moves).values()])
        ran = np.array([bool(outcome.latency_ms) for outcome in outcomes])
        costs = np.array([outcome.cost for outcome in outcomes])
        passed, accurate = costs < np.inf, costs <= CLEARLY_SLOWER * costs.min()
        self.crash_hazards = failure_risk.hazards(sets[~ran], sets[ran])
        self.accuracy_hazards = failure_risk.hazards(sets[ran & ~passed], sets[accurate])
        self.untried = ~sets[ran].any(0) & (self.crash_hazards < FAULTY)

        odds, engines = np.ones(self.size), dict[str, Floats]()
        for row, outcome in zip(sets, outcomes, strict=True):
            if outcome.identity:
                odds[engines.setdefault(outcome.identity, row) != row] = _INERT_ODDS
        times = np.log([outcome.latency_ms for outcome in outcomes if outcome.latency_ms])
        alone = effects.fit(sets[ran], times, odds, noise)
        likely = np.argsort(-alone.chance, kind="stable")[:_PAIRED]
        self._pairs = likely[np.array(np.triu_indices(len(likely), 1))]
        odds = np.append(odds, np.full(self._pairs.shape[1], _PAIR_ODDS))
        self.effects = effects.fit(self.terms(sets[ran]), times, odds, noise)
        self.secured = float(self.gain(sets[passed]).max())  # by a build that has passed

    def terms(self, sets: Floats) -> Floats:
        """A column for each of the effects: the moves, then the pairs."""
        return np.hstack([sets, sets[..., self._pairs].prod(-2)])

    def gain(self, sets: Floats) -> Floats:
        return -self.terms(sets) @ self.effects.mean

    def one_value_each(self, sets: Floats, merits: Floats) -> Floats:
        """Of several values of a knob, the one with the most merit stays."""
        ranks = sets * (1 + merits.argsort(kind="stable").argsort())
        highest = np.maximum.reduceat(ranks, self._counts.cumsum() - self._counts, -1)
        return np.where(ranks == highest.repeat(self._counts, -1), sets, 0)

    def best(self, tolls: Floats) -> Floats:
        """The set in which each move earns its toll, and its risk to what the others gain."""
        hazards = self.crash_hazards + self.accuracy_hazards
        alone, together = -self.effects.mean[: self.size], np.zeros((self.size, self.size))
        together[tuple(self._pairs)] = -self.effects.mean[self.size :]
        together += together.T
        hope = alone + together.clip(0).sum(1) - tolls
        chosen = self.one_value_each(1.0 * ((hope > 0) & (hazards < FAULTY)), hope)
        failure_odds = np.expm1(hazards.clip(max=FAULTY))
        while chosen.any():
            adds = alone + together @ chosen
            risks = failure_odds * (self.gain(chosen) - adds).clip(0)
            worth = np.where(chosen, adds - tolls - risks, np.inf)
            if worth.min() > 0:
                break
            chosen[worth.argmin()] = 0
        return chosen

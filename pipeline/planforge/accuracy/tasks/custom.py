"""A user's own metric, which sees the whole set."""

import math
from typing import Any

import numpy as np

from planforge import user_code
from planforge.accuracy import intervals
from planforge.accuracy.score import Check, Pair, Score, Task
from planforge.errors import PlanforgeError
from planforge.io.frames import Array, Arrays


class Custom(Task):
    """`function(outputs, labels)` over the whole set; higher is better"""

    metric, limit, reads = "custom", 0.99, ("slice", "function")

    def __init__(self, bound: Check, risk: float) -> None:
        super().__init__(bound, risk)
        self._function = user_code.load(f"{self.key}.function", str(self.check.function))
        self._pairs: list[Pair] = []

    def add(self, pair: Pair) -> None:
        if not self.output or self.output in pair.expected:
            self._pairs.append(pair)

    def _score(self, sides: list[Arrays], chosen: Array) -> float:
        outputs: dict[str, Any] = {}
        for name in [self.output] if self.output else sides[0]:
            arrays = [self.part(sides[i][name]).copy() for i in chosen if name in sides[i]]
            outputs[name] = np.stack(arrays) if len({a.shape for a in arrays}) == 1 else arrays
        labels: Any = [self._pairs[index].row.label for index in chosen]
        if not any(isinstance(label, (list, dict)) for label in labels):
            labels = None if labels[0] is None else np.array(labels)
        return float(
            user_code.call(str(self.check.function), lambda: float(self._function(outputs, labels)))
        )

    def scores(self) -> list[Score]:
        ours, theirs = [p.actual for p in self._pairs], [p.expected for p in self._pairs]
        count = len(self._pairs)
        value, reference = (self._score(side, np.arange(count)) for side in (ours, theirs))
        if not (math.isfinite(value) and math.isfinite(reference)):
            note = f"{self.check.function} gave {value} for the engine and {reference} for FP32"
            return [Score(self.name, "custom", self.output, None, count, note)]

        def difference(chosen: Array) -> float:
            try:
                return self._score(ours, chosen) - self._score(theirs, chosen)
            except PlanforgeError:  # it worked on the whole set, so this resample is the odd one
                return math.nan

        bounds = intervals.by_bootstrap(difference, count, reference, self.risk)
        return [Score(self.name, "custom", self.output, value, count, "", bounds, reference)]

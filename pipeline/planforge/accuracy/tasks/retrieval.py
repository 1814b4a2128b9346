"""Gates for embeddings and for rankers."""

import numpy as np

from planforge import losses
from planforge.accuracy import intervals
from planforge.accuracy.score import Score, Task
from planforge.accuracy.settings import CheckSettings
from planforge.data.sample import Row
from planforge.errors import ConfigError
from planforge.io.frames import Array


class Embedding(Task):
    """the mean cosine of pooled, masked embeddings; the worst sample is limited too"""

    metric, limit = "embedding", 0.999

    def __init__(self, name: str, check: CheckSettings) -> None:
        super().__init__(name, check)
        self._seen: list[tuple[float, str]] = []

    def _pooled(self, values: Array) -> Array:
        values = values.astype(np.float64)
        if values.ndim != 2 or not len(values):
            return values
        return np.asarray(
            {"mean": values.mean(0), "first": values[0], "last": values[-1]}[self.check.pooling]
        )

    def _add(self, row: Row, actual: Array, expected: Array) -> None:
        self._seen.append(
            (1 - losses.cosine(self._pooled(actual), self._pooled(expected)), row.origin)
        )

    def scores(self) -> list[Score]:
        values, (worst, origin) = [value for value, _ in self._seen], min(self._seen)
        mean, bounds = float(np.mean(values)), intervals.of_mean(values)
        return [
            Score(self.name, "embedding", self.output, mean, len(values), "", bounds),
            Score(
                self.name, "worst_embedding", self.output, worst, len(values), f"worst: {origin}"
            ),
        ]


class Rank(Task):
    """the share of pairs within a `group` that keep FP32's order"""

    metric, limit = "rank", 0.98

    def __init__(self, name: str, check: CheckSettings) -> None:
        super().__init__(name, check)
        self._groups: dict[str | None, list[tuple[float, float]]] = {}

    def _add(self, row: Row, actual: Array, expected: Array) -> None:
        if row.group is None or expected.size != 1:
            problem = (
                f"{row.origin} has no group."
                if row.group is None
                else "it needs one score for each sample."
            )
            fix = "give the samples a `group`, such as the query; pick the score with `slice`."
            raise ConfigError(f"{self.key}.metric", "rank", problem, fix)
        self._groups.setdefault(row.group, []).append((actual.item(), expected.item()))

    def scores(self) -> list[Score]:
        shares = []
        for members in self._groups.values():
            ours, theirs = (np.subtract.outer(side, side) for side in zip(*members, strict=True))
            if (theirs > 0).any():
                shares.append(float(np.mean(ours[theirs > 0] > 0)))
        if not shares:
            return [
                Score(self.name, "rank", self.output, None, 0, "no group has two samples to order")
            ]
        bounds = intervals.of_share(sum(shares), len(shares))
        return [
            Score(self.name, "rank", self.output, float(np.mean(shares)), len(shares), "", bounds)
        ]

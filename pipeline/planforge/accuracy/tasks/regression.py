"""The gate for models that give numbers: rerankers, regressors, and multi-label classifiers."""

import numpy as np

from planforge.accuracy.score import Check, Score, Task
from planforge.accuracy.settings import CheckSettings
from planforge.data.sample import Row
from planforge.errors import ConfigError
from planforge.io.frames import Array
from planforge.shapes.signature import Signature


class Scores(Task):
    """Spearman's correlation with FP32's scores over the samples; the mean, if there are several"""

    metric, limit, reads, answer = "scores", 0.98, ("slice", "activation"), "scores"
    unsure_at_corners = True

    @staticmethod
    def propose(signature: Signature) -> list[CheckSettings]:
        named = (s for s in signature.outputs if s.name.lower() in ("logits", "score", "scores"))
        lone = len(signature.outputs) == 1
        return [CheckSettings(output=s.name) for s in named if lone and s.dims[1:] == (1,)]

    @staticmethod
    def suits(signature: Signature) -> bool:
        return any(len(spec.dims) in (1, 2) for spec in signature.outputs)

    def __init__(self, bound: Check, risk: float) -> None:
        super().__init__(bound, risk)
        self._rows: list[Array] = []

    def _add(self, row: Row, actual: Array, expected: Array) -> None:
        if self._rows and self._rows[0].shape[1] != expected.size:
            problem = f"{row.origin} has another number of scores than other samples."
            raise ConfigError(f"{self.key}.metric", self.metric, problem, "use `relative`.")
        self._rows.append(np.array([actual.reshape(-1), expected.reshape(-1)], np.float64))

    def scores(self) -> list[Score]:
        from scipy.stats import rankdata

        values = np.array(self._rows)  # [sample, side, score]
        values = values[..., np.ptp(values[:, 1], axis=0) > 0]
        if not values.size:
            note = "FP32 gives every sample the same score, so there is no order to compare"
            return [Score(self.name, self.metric, self.output, None, len(values), note)]

        def correlation(chosen: Array) -> tuple[float, float]:
            ranks = rankdata(values[chosen], axis=0) - (len(chosen) + 1) / 2
            ours, theirs = ranks[:, 0], ranks[:, 1]
            norms = np.sqrt((ours**2).sum(0) * (theirs**2).sum(0))
            found = (ours * theirs).sum(0) / np.maximum(norms, 1e-12)
            return np.where(theirs.any(0), found, 1).mean(), 1.0

        return [self.resampled(correlation, len(values), False)]

"""Gates for embeddings and for rankers."""

import math
from collections.abc import Sequence

import numpy as np

from planforge.accuracy import intervals, magnitudes
from planforge.accuracy.score import POOLED, Check, Score, Task
from planforge.accuracy.settings import CheckSettings
from planforge.data.sample import Row
from planforge.errors import ConfigError
from planforge.io.frames import Array
from planforge.runtime.manifest import GateResult
from planforge.shapes.signature import Signature

# The names that Transformers and sentence-transformers give to [batch, tokens, features].
_TOKENS_FIRST = ("last_hidden_state", "token_embeddings")
_POOLED = ("sentence_embedding", "pooler_output", "text_embeds", "image_embeds", "embeddings")
INT8_LIMIT = 0.99  # what new projects are given. The default, which old ones rely on, is tighter.


class Embedding(Task):
    """the mean cosine of pooled, masked embeddings; the worst sample is limited too"""

    metric, limit, reads = "embedding", 0.999, ("slice", "axis", "pooling")

    @staticmethod
    def propose(signature: Signature) -> list[CheckSettings]:
        named = (s for s in signature.outputs if s.name in (*_TOKENS_FIRST, *_POOLED))
        return [CheckSettings(limit=INT8_LIMIT, output=spec.name) for spec in named]

    @staticmethod
    def suits(signature: Signature) -> bool:
        widths = (spec.dims[-1] for spec in signature.outputs if len(spec.dims) in (2, 3))
        return any(isinstance(width, int) and width >= 16 for width in widths)

    @staticmethod
    def allowed_error(result: GateResult) -> float:
        is_worst = result.metric == "worst_embedding" and result.limit is not None
        return math.sqrt(2 * max(1 - (result.limit or 0), 0)) if is_worst else 0.0

    def __init__(self, bound: Check, risk: float) -> None:
        super().__init__(bound, risk)
        self._means: list[float] = []
        self._worst: list[tuple[float, str]] = []
        self._note = ""

    def _feature_axis(self, values: Array) -> int | None:
        """None if the sample is one vector, however it is shaped."""
        axes, is_plain = self.possible_axes(values), self.check.pooling == "mean"
        if values.ndim < 2 or (values.ndim > 2 and self.check.axis is None and is_plain):
            return None
        if len(axes) > 1 and self.output in _TOKENS_FIRST:
            return -1
        if len(axes) != 1:
            raise self.ask_for_axis(values, "features")
        return axes[0]

    def _vectors(self, values: Array) -> Sequence[Array]:
        axis, values = self._feature_axis(values), magnitudes.widened(values)
        if axis is None or not values.size:
            return [values]
        tokens = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
        if self.check.pooling == "none":
            return list(tokens)
        if len(tokens) > 1:
            self._note = f"{POOLED} ({self.check.pooling})"
        return [
            {"mean": tokens.mean(0), "first": tokens[0], "last": tokens[-1]}[self.check.pooling]
        ]

    def _add(self, row: Row, actual: Array, expected: Array) -> None:
        losses = list(map(magnitudes.cosine_loss, self._vectors(actual), self._vectors(expected)))
        self._means.append(1 - float(np.mean(losses)))
        self._worst.append((1 - float(np.max(losses)), row.origin))

    def scores(self) -> list[Score]:
        values, (worst, origin) = self._means, min(self._worst)
        mean, bounds = float(np.mean(values)), intervals.of_mean(values, self.risk)
        return [
            Score(self.name, "embedding", self.output, mean, len(values), self._note, bounds),
            Score(
                self.name, "worst_embedding", self.output, worst, len(values), f"worst: {origin}"
            ),
        ]


class Rank(Task):
    """the share of pairs within a `group` that keep FP32's order"""

    metric, limit, answer = "rank", 0.98, "scores"

    def __init__(self, bound: Check, risk: float) -> None:
        super().__init__(bound, risk)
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
        bounds = intervals.of_share(float(np.mean(shares)), np.ones(len(shares)), self.risk)
        return [
            Score(self.name, "rank", self.output, float(np.mean(shares)), len(shares), "", bounds)
        ]

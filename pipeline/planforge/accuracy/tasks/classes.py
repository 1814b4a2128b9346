"""Gates for models that pick a class along the last axis."""

from collections.abc import Collection, Sequence

import numpy as np

from planforge.accuracy import intervals
from planforge.accuracy.score import Score, Task
from planforge.accuracy.settings import CheckSettings
from planforge.data.sample import Row
from planforge.errors import ConfigError, PlanforgeError
from planforge.io.frames import Array
from planforge.shapes.signature import TensorSpec

_NAMES = ("logits", "probs", "probabilities")


class _Classes(Task):
    def __init__(self, name: str, check: CheckSettings) -> None:
        super().__init__(name, check)
        self._columns: dict[str, list[Array]] = {}

    def _add(self, row: Row, actual: Array, expected: Array) -> None:
        count = expected.shape[-1] if expected.ndim else 1
        if count <= self.check.k:
            raise ConfigError(
                f"{self.key}.metric",
                self.check.metric,
                f"output {self.output!r} has {count} value(s) for each sample, so its top "
                f"{self.check.k} cannot be wrong.",
                "for a single logit use `rank` with groups, or a loss such as `lInf`.",
            )
        actual, expected = actual.reshape(-1, count), expected.reshape(-1, count)
        top_two = np.partition(expected, -2, axis=1)[:, -2:]
        found = {
            "ours": actual.argmax(1),
            "theirs": expected.argmax(1),
            "margin": np.ptp(top_two, axis=1),
        }
        labels = found["theirs"] if row.label is None else self._labels(row, len(actual), count)
        for side, values in (("our_hits", actual), ("their_hits", expected)):
            top = np.argsort(-values.astype(np.float64), axis=1, kind="stable")[:, : self.check.k]
            found[side] = (top == labels[:, None]).any(1)
        self._labelled = row.label is not None
        for name, column in (found | {"labels": labels}).items():
            self._columns.setdefault(name, []).append(column)

    def _labels(self, row: Row, size: int, count: int) -> Array:
        labels = np.asarray(row.label).reshape(-1)[:size]  # a sequence's may be padded
        numeric = labels.dtype.kind in "biuf" and np.size(row.label) in range(
            size, 2 if size == 1 else 1 << 62
        )
        if not (numeric and ((labels >= 0) & (labels < count) & (labels % 1 == 0)).all()):
            raise PlanforgeError(
                f"{row.origin} has the label {str(row.label)[:60]!r}, but output {self.output!r} "
                f"has classes 0 to {count - 1}. Use those numbers, or list the names in "
                "data.classes."
            )
        return labels.astype(np.int64)

    def _found(self) -> dict[str, Array]:
        return {name: np.concatenate(parts) for name, parts in self._columns.items()}

    def _share(self, metric: str, hits: Array) -> Score:
        bounds = intervals.of_share(int(hits.sum()), len(hits))
        return Score(self.name, metric, self.output, float(hits.mean()), len(hits), "", bounds)

    def _accuracy(self, metric: str, found: dict[str, Array]) -> Score:
        ours, theirs = found["our_hits"], found["their_hits"]
        if not self._labelled:  # FP32's own choice stands in for the label
            return self._share(metric, ours)
        bounds = intervals.of_accuracy(ours, theirs)
        value, reference = float(ours.mean()), float(theirs.mean())
        return Score(self.name, metric, self.output, value, len(ours), "", bounds, reference)


class Classification(_Classes):
    """top-1 accuracy, and agreement with FP32"""

    metric, limit = "classification", 0.99

    @staticmethod
    def recognise(outputs: Sequence[TensorSpec], labelled: Collection[str]) -> list[CheckSettings]:
        rows = [s for s in outputs if len(s.dims) == 2 and isinstance(s.dims[1], int)]
        named = [s.name for s in rows if s.dims[1] not in (0, 1) and s.name.lower() in _NAMES]
        return [CheckSettings(output=s.name) for s in outputs if s.name in (*labelled, *named)]

    def scores(self) -> list[Score]:
        found = self._found()
        same = found["ours"] == found["theirs"]
        sure = found["margin"] > np.median(found["margin"])
        confident = same[sure] if sure.any() else same
        return [
            *([self._accuracy("accuracy", found)] if self._labelled else []),
            self._share("agreement", same),
            self._share("confident_agreement", confident),
        ]


class TopK(_Classes):
    """top-k accuracy"""

    metric, limit = "top_k", 0.99

    def scores(self) -> list[Score]:
        return [self._accuracy("top_k", self._found())]


class F1(_Classes):
    """macro F1"""

    metric, limit = "f1", 0.99

    def scores(self) -> list[Score]:
        found = self._found()
        labels = found["labels"]

        def f1(side: str, chosen: Array) -> float:
            return _macro_f1(found[side][chosen], labels[chosen])

        everything = np.arange(len(labels))
        reference = f1("theirs", everything)
        bounds = intervals.by_bootstrap(
            lambda c: f1("ours", c) - f1("theirs", c), len(labels), reference
        )
        value = f1("ours", everything)
        known = reference if self._labelled else None
        return [Score(self.name, "f1", self.output, value, len(labels), "", bounds, known)]


def _macro_f1(predicted: Array, labels: Array) -> float:
    size = int(max(predicted.max(), labels.max())) + 1
    hits, made, true = (
        np.bincount(a, minlength=size) for a in (labels[predicted == labels], predicted, labels)
    )
    return float(np.mean(2 * hits[true > 0] / (made + true)[true > 0]))

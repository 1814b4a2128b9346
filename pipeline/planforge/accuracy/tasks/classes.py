"""Gates for models that pick a class: for a whole sample, or for each token or pixel."""

from collections.abc import Collection, Sequence
from typing import ClassVar

import numpy as np

from planforge.accuracy import intervals
from planforge.accuracy.score import NO_LABELS, Check, Score, Task, takes_tokens
from planforge.accuracy.settings import CheckSettings
from planforge.data.sample import Row
from planforge.errors import ConfigError, PlanforgeError
from planforge.io.frames import Array
from planforge.shapes.signature import Signature, TensorSpec

_NAMES = ("logits", "probs", "probabilities")

_Decisions = dict[str, Array]  # columns, with a row for each decision


class _Classes(Task):
    reads: ClassVar[tuple[str, ...]] = ("slice", "axis")
    answer = "classes"

    def __init__(self, bound: Check, risk: float) -> None:
        super().__init__(bound, risk)
        self._samples: list[_Decisions] = []
        self._labelled: list[_Decisions] = []

    def _class_axis(self, row: Row, expected: Array) -> int:
        axes, shape = self.possible_axes(expected), expected.shape
        if len(axes) > 1:  # labels have the shape of all the other axes
            axes = [a for a in axes if np.shape(row.label) == shape[:a] + shape[a + 1 :]]
        if len(axes) != 1:
            raise self.ask_for_axis(expected, "classes")
        return axes[0]

    def _add(self, row: Row, actual: Array, expected: Array) -> None:
        axis = self._class_axis(row, expected) if expected.ndim else 0
        count = expected.shape[axis] if expected.ndim else 1
        if count <= self.check.k:
            raise ConfigError(
                f"{self.key}.metric",
                self.check.metric,
                f"output {self.output!r} has {count} value(s) for each sample, so its top "
                f"{self.check.k} cannot be wrong.",
                "for a single logit use `rank` with groups, or a loss such as `lInf`.",
            )
        if not expected.size:
            return
        actual, expected = (np.moveaxis(a, axis, -1).reshape(-1, count) for a in (actual, expected))
        top_two = np.partition(expected, -2, axis=1)[:, -2:].astype(np.float64)
        found = {
            "ours": actual.argmax(1),
            "theirs": expected.argmax(1),
            "margin": np.ptp(top_two, axis=1),
        }
        labels = found["theirs"] if row.label is None else self._labels(row, len(actual), count)
        for side, values in (("our_hits", actual), ("their_hits", expected)):
            top = np.argsort(-values.astype(np.float64), axis=1, kind="stable")[:, : self.check.k]
            found[side] = (top == labels[:, None]).any(1)
        self._samples.append(found | {"labels": labels})
        if row.label is not None:
            self._labelled.append(self._samples[-1])

    def _labels(self, row: Row, size: int, count: int) -> Array:
        labels = np.asarray(row.label).reshape(-1)
        if len(labels) < size or len(labels) > size == 1:
            raise PlanforgeError(
                f"{row.origin} has {len(labels)} label(s), but output {self.output!r} picks "
                f"{size} class(es) for it. Give a label for each, or set data.ignore_labels=true."
            )
        labels, numeric = labels[:size], labels.dtype.kind in "biuf"  # a sequence's may be padded
        if not (numeric and ((labels >= 0) & (labels < count) & (labels % 1 == 0)).all()):
            raise PlanforgeError(
                f"{row.origin} has the label {str(row.label)[:60]!r}, but output {self.output!r} "
                f"has classes 0 to {count - 1}. Use those numbers, or list the names in "
                "data.classes."
            )
        return labels.astype(np.int64)

    def scores(self) -> list[Score]:
        if not self._samples:
            return [Score(self.name, self.metric, self.output, None, 0, "it is always empty")]
        return self._scores(_joined(self._labelled or self._samples))

    def _scores(self, scored: _Decisions) -> list[Score]:
        """`scored` holds the samples with labels, or all if none has any."""
        raise NotImplementedError

    def _share(self, metric: str, hits: Array, owners: Array, note: str = "") -> Score:
        share, sizes = float(hits.mean()), np.unique(owners, return_counts=True)[1]
        bounds = intervals.of_share(share, sizes, self.risk)
        return Score(self.name, metric, self.output, share, len(sizes), note, bounds)

    def _accuracy(self, metric: str, found: _Decisions) -> Score:
        ours, theirs, count = found["our_hits"], found["their_hits"], len(self._labelled)
        if not count:
            return self._share(metric, ours, found["owners"], NO_LABELS)
        bounds = intervals.of_accuracy(ours, theirs, found["owners"], self.risk)
        value, reference = float(ours.mean()), float(theirs.mean())
        return Score(self.name, metric, self.output, value, count, "", bounds, reference)


def _joined(samples: Sequence[_Decisions]) -> _Decisions:
    owners = np.repeat(np.arange(len(samples)), [len(sample["ours"]) for sample in samples])
    return {n: np.concatenate([s[n] for s in samples]) for n in samples[0]} | {"owners": owners}


class Classification(_Classes):
    """top-1 accuracy, and agreement with FP32"""

    metric, limit = "classification", 0.99

    @staticmethod
    def recognise(outputs: Sequence[TensorSpec], labelled: Collection[str]) -> list[CheckSettings]:
        rows = [s for s in outputs if len(s.dims) == 2 and isinstance(s.dims[1], int)]
        named = [s.name for s in rows if s.dims[1] not in (0, 1) and s.name.lower() in _NAMES]
        return [CheckSettings(output=s.name) for s in outputs if s.name in (*labelled, *named)]

    @staticmethod
    def propose(signature: Signature) -> list[CheckSettings]:
        tagged = (s for s in signature.outputs if s.name == "logits" and len(s.dims) == 3)
        by_token = (s for s in tagged if takes_tokens(signature) and s.dims[2] != 1)
        return [CheckSettings(output=spec.name, axis=-1) for spec in by_token]

    @staticmethod
    def suits(signature: Signature) -> bool:
        ranks = (2, 3) if takes_tokens(signature) else (2,)
        return any(len(s.dims) in ranks and s.dims[-1] != 1 for s in signature.outputs)

    def _scores(self, scored: _Decisions) -> list[Score]:
        found = _joined(self._samples)
        same, owners = found["ours"] == found["theirs"], found["owners"]
        sure = found["margin"] > np.median(found["margin"])
        sure |= not sure.any()
        return [
            *([self._accuracy("accuracy", scored)] if self._labelled else []),
            self._share("agreement", same, owners, "" if self._labelled else NO_LABELS),
            self._share("confident_agreement", same[sure], owners[sure]),
        ]


class TopK(_Classes):
    """top-k accuracy"""

    metric, limit, reads = "top_k", 0.99, ("slice", "axis", "k")

    def _scores(self, scored: _Decisions) -> list[Score]:
        return [self._accuracy("top_k", scored)]


class F1(_Classes):
    """macro F1"""

    metric, limit = "f1", 0.99

    def _scores(self, scored: _Decisions) -> list[Score]:
        labels, count = scored["labels"], len(self._labelled or self._samples)

        def f1(side: str, chosen: Array) -> float:
            weights = np.bincount(chosen, minlength=count)[scored["owners"]]
            return _macro_f1(scored[side], labels, weights)

        value, reference = (f1(side, np.arange(count)) for side in ("ours", "theirs"))
        bounds = intervals.by_bootstrap(
            lambda c: f1("ours", c) - f1("theirs", c), count, reference, self.risk
        )
        known = reference if self._labelled else None
        return [Score(self.name, "f1", self.output, value, count, "", bounds, known)]


def _macro_f1(predicted: Array, labels: Array, weights: Array) -> float:
    size = int(max(predicted.max(), labels.max())) + 1
    hits = np.bincount(labels, weights * (predicted == labels), size)
    made, true = (np.bincount(a, weights, size) for a in (predicted, labels))
    return float(np.mean(2 * hits[true > 0] / (made + true)[true > 0]))

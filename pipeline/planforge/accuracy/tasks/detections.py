"""Detections matched by class and overlap, whatever their order and count."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from planforge.accuracy import intervals
from planforge.accuracy.score import Pair, Score, Task
from planforge.accuracy.settings import CheckSettings
from planforge.errors import ConfigError
from planforge.io.frames import Array, Arrays
from planforge.shapes.signature import TensorSpec

# A detection just above the threshold on one side may be just below it on the other.
_SCORE_SLACK = 0.1


@dataclass(frozen=True)
class _Found:
    boxes: Array
    scores: Array
    classes: Array


class Detections(Task):
    """the share of detections, on both sides, with a match of the same class and enough overlap"""

    metric, limit = "detection", 0.95

    @staticmethod
    def recognise(outputs: Sequence[TensorSpec], labelled: Collection[str]) -> list[CheckSettings]:
        return [CheckSettings()] * ({"logits", "pred_boxes"} <= {spec.name for spec in outputs})

    def __init__(self, name: str, check: CheckSettings, may_be_empty: bool = False) -> None:
        super().__init__(name, check)
        self._settings, self._may_be_empty = check.detection, may_be_empty
        self._matched = self._total = self._samples = 0

    def add(self, pair: Pair) -> None:
        if self._settings.boxes in pair.expected:
            ours, theirs = self._decode(pair.actual), self._decode(pair.expected)
            self._samples += 1
            self._match(theirs, ours)  # what was lost
            self._match(ours, theirs)  # what was made up

    def _decode(self, outputs: Arrays) -> _Found:
        settings = self._settings
        boxes = self.part(outputs[settings.boxes], settings.boxes_slice).astype(np.float64)
        scores = self.part(outputs[settings.scores], settings.scores_slice).astype(np.float64)
        if boxes.ndim == 2 and boxes.shape[0] == 4 != boxes.shape[1]:  # as YOLO exports have them
            boxes, scores = boxes.T, scores.T
        if boxes.ndim != 2 or boxes.shape[1] != 4 or scores.shape[:1] != boxes.shape[:1]:
            problem = f"a sample has boxes {list(boxes.shape)} and scores {list(scores.shape)}."
            fix = (
                "name outputs, or slices of them, with 4 numbers and the scores of each detection."
            )
            raise ConfigError(f"{self.key}.detection", settings.boxes, problem, fix)
        scores = scores[:, None] if scores.ndim == 1 else scores
        if settings.activation == "softmax":
            powers = np.exp(scores - scores.max(1, keepdims=True, initial=-np.inf))
            scores = (powers / powers.sum(1, keepdims=True))[:, :-1]
        elif settings.activation == "sigmoid":
            scores = (1 + np.tanh(scores / 2)) / 2
        if not scores.shape[1]:
            key = f"{self.key}.detection.activation"
            raise ConfigError(key, "softmax", "there is only one score.", "use sigmoid or none.")
        classes = outputs[settings.classes].reshape(-1) if settings.classes else scores.argmax(1)
        best = scores.max(1)
        if settings.count:
            best[int(outputs[settings.count].item()) :] = -1
        if settings.box_format != "xyxy":
            corner = boxes[:, :2] - boxes[:, 2:] / 2 * (settings.box_format == "cxcywh")
            boxes = np.hstack([corner, corner + boxes[:, 2:]])
        kept = np.flatnonzero(best >= max(settings.threshold - _SCORE_SLACK, 1e-9))
        kept = kept[np.argsort(-best[kept], kind="stable")]
        return _Found(boxes[kept], best[kept], classes[kept])

    def _match(self, wanted: _Found, offered: _Found) -> None:
        free = np.ones(len(offered.scores), bool)
        for index in np.flatnonzero(wanted.scores >= self._settings.threshold):
            eligible = free & (offered.classes == wanted.classes[index])
            overlaps = np.where(eligible, _overlap(wanted.boxes[index], offered.boxes), -1)
            self._total += 1
            if overlaps.max(initial=-1) >= self._settings.iou:
                free[overlaps.argmax()] = False
                self._matched += 1

    def scores(self) -> list[Score]:
        if not self._total and not self._may_be_empty:
            note = "nothing was detected, so nothing was compared; check the data and the threshold"
            return [Score(self.name, "detection", self.output, None, self._samples, note)]
        value = self._matched / self._total if self._total else 1.0
        count = max((self._total + 1) // 2, 1)  # each detection was counted from both sides
        bounds, note = intervals.of_share(value * count, count), f"{self._total // 2} detections"
        return [Score(self.name, "detection", self.output, value, self._samples, note, bounds)]


def _overlap(box: Array, others: Array) -> Array:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    return np.where((others == box).all(1), 1.0, shared / np.maximum(union, 1e-12))

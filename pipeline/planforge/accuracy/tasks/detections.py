"""Detections matched by class and overlap, whatever their order and count."""

from collections.abc import Collection, Sequence

import numpy as np

from planforge.accuracy import intervals
from planforge.accuracy.score import Check, Pair, Score, Task, takes_image
from planforge.accuracy.settings import CheckSettings
from planforge.accuracy.worst_sample import WorstSample
from planforge.io.frames import Array, Arrays
from planforge.processing import box_layouts
from planforge.processing.candidates import BoxLayout, Candidates, decode, overlap
from planforge.shapes.signature import Signature, TensorSpec

# A detection just above the threshold on one side may be just below it on the other.
_SCORE_SLACK = 0.1
_STAND_INS, _MOST_COMPARED = 5, 20


def candidates_of(check: Check, outputs: Arrays, least_score: float) -> Candidates:
    key, settings = f"gate.checks.{check.name}", check.settings
    return decode(
        BoxLayout(key, settings.detection, settings.axis, check.positions), outputs, least_score
    )


class Detections(Task):
    """the share of detections, on both sides, with a match of the same class and enough overlap"""

    metric, limit, reads = "detection", 0.95, ("detection", "axis")
    answer = "objects"

    @staticmethod
    def recognise(outputs: Sequence[TensorSpec], labelled: Collection[str]) -> list[CheckSettings]:
        return [CheckSettings()] * ({"logits", "pred_boxes"} <= {spec.name for spec in outputs})

    @staticmethod
    def propose(signature: Signature) -> list[CheckSettings]:
        return [CheckSettings()] * bool(box_layouts.recognise(signature))

    @staticmethod
    def suits(signature: Signature) -> bool:
        shapes = [spec.dims for spec in signature.outputs]
        return takes_image(signature) and any(len(d) == 3 or d[1:] == (4,) for d in shapes)

    @staticmethod
    def parts(settings: CheckSettings) -> Sequence[tuple[str | None, str | None]]:
        found = settings.detection
        return [
            (found.boxes, found.boxes_slice),
            (found.scores, found.scores_slice),
            (found.classes, found.classes_slice),
            (found.count, None),
        ]

    def __init__(self, bound: Check, risk: float) -> None:
        super().__init__(bound, risk)
        self._settings, self._matched = self.check.detection, 0
        self._counts: list[int] = []  # for each sample, of both sides

    def add(self, pair: Pair) -> None:
        if self.output in pair.expected:
            least = max(self._settings.threshold - _SCORE_SLACK, 1e-9)
            ours, theirs = (
                candidates_of(self.bound, side, least).suppressed(self._settings.nms)
                for side in (pair.actual, pair.expected)
            )
            self._counts.append(0)
            self._match(theirs, ours)  # what was lost
            self._match(ours, theirs)  # what was made up

    def _match(self, wanted: Candidates, offered: Candidates) -> None:
        free = np.ones(len(offered.scores), bool)
        for index in np.flatnonzero(wanted.scores >= self._settings.threshold):
            eligible = free & (offered.classes == wanted.classes[index])
            overlaps = np.where(eligible, overlap(wanted.boxes[index], offered.boxes), -1)
            self._counts[-1] += 1
            if overlaps.max(initial=-1) >= self._settings.iou:
                free[overlaps.argmax()] = False
                self._matched += 1

    def scores(self) -> list[Score]:
        total, samples = sum(self._counts), len(self._counts)
        if not total:
            note = "nothing was detected, so nothing was compared; check the data and the threshold"
            return [Score(self.name, "detection", self.output, None, samples, note)]
        value, note = self._matched / total, f"{total // 2} detections"
        bounds = intervals.of_share(value, np.array(self._counts), self.risk)
        return [Score(self.name, "detection", self.output, value, samples, note, bounds)]


class DetectionDrift(WorstSample):
    """The relative error from FP32's detections to the engine's nearest candidates, in any order.

    Where FP32 detects nothing, its best candidates stand in.
    """

    def add(self, pair: Pair) -> None:
        if self.output not in pair.expected:
            return
        ours, theirs = (
            candidates_of(self.bound, side, -np.inf) for side in (pair.actual, pair.expected)
        )
        threshold = self.check.detection.threshold
        count = min(int((theirs.scores >= threshold).sum()) or _STAND_INS, _MOST_COMPARED)
        if len(ours.scores) and len(theirs.scores):
            errors = [
                _errors(ours, box, raw).min()
                for box, raw in zip(theirs.boxes[:count], theirs.raw[:count], strict=True)
            ]
        else:
            errors = [any((s.scores >= threshold + _SCORE_SLACK).any() for s in (ours, theirs))]
        self._losses.append(float(np.median(np.array(errors, float))))
        self._seen.append((pair.content, pair.row.origin))

    def _values(self) -> Array:
        return np.array(self._losses)


def _errors(offered: Candidates, box: Array, raw: Array) -> Array:
    """How far each candidate is from a detection, by its box or by its scores."""
    norm = np.linalg.norm
    # A tiny box far from the origin, or a single logit near zero, would magnify rounding.
    size, score = max(norm(box[2:] - box[:2]), norm(box) / 4, 1e-9), max(norm(raw), 0.5)
    by_box, by_score = norm(offered.boxes - box, axis=1), norm(offered.raw - raw, axis=1)
    return np.asarray(np.maximum(by_box / size, by_score / score))

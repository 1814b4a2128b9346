"""A detector's outputs for one sample, read as boxes with a score and a class."""

from dataclasses import dataclass, replace

import numpy as np

from planforge.errors import ConfigError
from planforge.io.frames import Array, Arrays
from planforge.processing import decoding
from planforge.processing.settings import DetectionSettings
from planforge.processing.slicing import cut

_MOST_KEPT = 300  # by suppression, as in Ultralytics


@dataclass(frozen=True)
class BoxLayout:
    key: str  # of the check, for errors
    settings: DetectionSettings
    axis: int | None  # of a box's numbers, from the end
    positions: tuple[int, ...] = ()  # the axes that are known to run over the detections


@dataclass(frozen=True)
class Candidates:
    """The best come first."""

    boxes: Array  # as two corners
    scores: Array
    classes: Array
    raw: Array  # the score of each class, as the model gave it

    def in_pixels(self, size: tuple[int, ...]) -> Array:
        """`size` is the input's width and height. DETR gives fractions of it, and YOLO pixels."""
        are_fractions = np.abs(self.boxes).max(initial=0) <= 2
        return self.boxes * np.tile(size, 2) if are_fractions else self.boxes

    def suppressed(self, iou: float | None) -> "Candidates":
        """Without the boxes that overlap a better one of their class by more than `iou`."""
        if iou is None:
            return self
        left, kept = np.arange(len(self.scores)), list[int]()
        while left.size and len(kept) < _MOST_KEPT:
            best, left = left[0], left[1:]
            kept.append(best)
            is_apart = overlap(self.boxes[best], self.boxes[left]) <= iou
            left = left[is_apart | (self.classes[left] != self.classes[best])]
        parts = ("boxes", "scores", "classes", "raw")
        return replace(self, **{name: getattr(self, name)[kept] for name in parts})


def overlap(box: Array, others: Array) -> Array:
    """Intersection over union."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    return np.where((others == box).all(1), 1.0, shared / np.maximum(union, 1e-12))


def decode(check: BoxLayout, outputs: Arrays, least_score: float) -> Candidates:
    settings, key = check.settings, f"{check.key}.detection"
    boxes = cut(f"{key}.boxes_slice", outputs[settings.boxes], settings.boxes_slice)
    raw = cut(f"{key}.scores_slice", outputs[settings.scores], settings.scores_slice)
    shapes = f"a sample has boxes {list(boxes.shape)} and scores {list(raw.shape)}."
    axis = _box_axis(check, outputs[settings.boxes].shape, boxes.shape) if boxes.ndim == 2 else None
    boxes, raw = ((a.T if axis == -2 else a).astype(np.float64) for a in (boxes, raw))
    raw = raw[:, None] if raw.ndim == 1 else raw
    if axis not in (-1, -2) or boxes.shape[1] != 4 or raw.shape[:-1] != boxes.shape[:1]:
        fix = (
            "name outputs, or slices of them, with 4 numbers and the scores of each detection. "
            "For [batch, 4 + classes, detections] the slices are ':4' and '4:', and `axis` is 1."
        )
        raise ConfigError(key, settings.boxes, shapes, fix)
    scores = _probabilities(key, raw, settings.activation)
    if settings.objectness:
        if scores.shape[1] < 2:
            raise ConfigError(f"{key}.objectness", True, "there is only one score.", "remove it.")
        scores = scores[:, :1] * scores[:, 1:]
    best, classes = scores.max(1), scores.argmax(1)
    if settings.classes:
        classes = cut(f"{key}.classes_slice", outputs[settings.classes], settings.classes_slice)
        if classes.size != len(best):
            problem = f"it has {classes.size} values for {len(best)} detections."
            fix = "name an output, or with `classes_slice` a part, that has one for each."
            raise ConfigError(f"{key}.classes", settings.classes, problem, fix)
    if settings.count:
        if outputs[settings.count].size != 1:
            problem, fix = "it is not one number for each sample.", "name the output that is."
            raise ConfigError(f"{key}.count", settings.count, problem, fix)
        best = best[: max(int(outputs[settings.count].item()), 0)]
    if settings.box_format != "xyxy":
        corner = boxes[:, :2] - boxes[:, 2:] / 2 * (settings.box_format == "cxcywh")
        boxes = np.hstack([corner, corner + boxes[:, 2:]])
    kept = np.flatnonzero(best >= least_score)
    kept = kept[np.argsort(-best[kept], kind="stable")]
    return Candidates(boxes[kept], best[kept], classes.reshape(-1)[kept], raw[kept])


def _box_axis(check: BoxLayout, whole: tuple[int, ...], boxes: tuple[int, ...]) -> int:
    """The axis of `boxes` with a box's four numbers. `whole` is the shape before the slice."""
    if check.axis is not None:
        return check.axis
    axis = -2 if boxes[0] == 4 and (boxes[1] != 4 or whole[-1] == 4 < whole[-2]) else -1
    width, count = whole[axis], boxes[-3 - axis]
    # Four of 8,400 columns look like boxes too, if the slice was meant for the other axis.
    is_list = (-3 - axis) in check.positions
    if boxes[axis] == 4 < width and (axis in check.positions or (width > count and not is_list)):
        problem = (
            f"the slices read a sample's {list(whole)} as {count} detections of {width} numbers "
            "each, which may be the wrong way round."
        )
        fix = (
            "for [batch, 4 + classes, detections], set it to 1 and write the slices as ':4' and "
            "'4:'. For [batch, detections, 4 + classes], set it to -1."
        )
        raise ConfigError(f"{check.key}.axis", None, problem, fix)
    return axis


def _probabilities(key: str, raw: Array, activation: str) -> Array:
    if activation == "sigmoid":
        return decoding.sigmoid(raw)
    if activation == "none":
        return raw
    if raw.shape[1] < 2:
        problem, fix = "there is only one score.", "use sigmoid or none."
        raise ConfigError(f"{key}.activation", activation, problem, fix)
    return decoding.softmax(raw)[:, :-1]

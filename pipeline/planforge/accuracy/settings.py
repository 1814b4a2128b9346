from dataclasses import dataclass, field
from typing import Literal

LOSSES = ("l0", "l1", "l2", "lInf", "cosine", "relative", "median_relative", "mismatch")


@dataclass(frozen=True)
class DetectionSettings:
    boxes: str = "pred_boxes"
    """The output with the boxes, [batch, detections, 4] or [detections, 4]."""
    scores: str = "logits"
    """The output with a score for each class, or with one score if `classes` is set."""
    classes: str | None = None
    """The output with each detection's class."""
    count: str | None = None
    """The output with the number of valid detections in each row."""
    boxes_slice: str | None = None
    """The part of its output that holds the boxes, such as `..., :4`."""
    scores_slice: str | None = None
    """The part of its output that holds the scores, such as `..., 4:`."""
    classes_slice: str | None = None
    """The part of its output that holds the classes, such as `..., 5`."""
    box_format: Literal["cxcywh", "xyxy", "xywh"] = "cxcywh"
    """How a box is written."""
    activation: Literal["softmax", "sigmoid", "none"] = "softmax"
    """What turns scores into probabilities. Under `softmax` the last class means no object."""
    threshold: float = 0.5
    """The probability from which a detection counts."""
    iou: float = 0.7
    """The least overlap of two boxes that match."""


@dataclass(frozen=True)
class CheckSettings:
    metric: str | None = None
    """What is measured. It defaults to the check's name."""
    limit: float | None = None
    """For a loss, the most that is allowed. For a task, the share of FP32's score to keep."""
    output: str | None = None
    """The output to check. It defaults to every output that the metric suits."""
    floor: float | None = None
    """For a task, the least score, whatever FP32's is."""
    slice: str | None = None
    """The part of each sample's output to check, as NumPy writes it, such as `..., 4:`."""
    axis: int | None = None
    """The axis of the classes, the features or a box's numbers. The batch axis counts as 0."""
    atol: float = 1e-5
    """The absolute tolerance of `l0`."""
    rtol: float = 1e-5
    """The relative tolerance of `l0`."""
    k: int = 1
    """The k of `top_k`."""
    pooling: Literal["mean", "first", "last"] = "mean"
    """How `embedding` pools the real tokens of a sequence."""
    function: str | None = None
    """For `custom`: `package.module:name` of `f(outputs, labels)`. Higher scores are better."""
    detection: DetectionSettings = field(default_factory=DetectionSettings)


@dataclass(frozen=True)
class GateSettings:
    checks: dict[str, CheckSettings] = field(default_factory=dict)
    """Checks by name. What none of them covers gets the default check."""
    strict: bool = False
    """Task checks must read `proven` on the acceptance set, not just `not refuted`."""
    min_samples: int | None = None
    """The fewest distinct acceptance samples on which an engine below FP16 may ship."""

    def code(self) -> dict[str, str]:
        """Config key -> import path."""
        return {
            f"gate.checks.{n}.function": c.function for n, c in self.checks.items() if c.function
        }

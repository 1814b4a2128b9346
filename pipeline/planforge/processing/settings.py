from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ImageSettings:
    size: list[int] | None = None
    """[height, width] as the model gets it. It defaults to the model's fixed size."""
    fit: Literal["crop", "stretch", "stretch_crop", "letterbox", "scale"] = "crop"
    """`crop` resizes and takes the centre. `letterbox` pads. `scale` keeps the proportions."""
    resize: int | None = None
    """The short side before a crop, or under `scale`. By default, the least that covers `size`."""
    longest: int | None = None
    """Under `scale`, the most that the long side may be."""
    centre: Literal["down", "nearest"] = "down"
    """How an odd margin of a crop is halved. Transformers rounds down, torchvision to nearest."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    """The resampling filter."""
    pad_value: int = 114
    """The grey of a letterbox's bars, from 0 to 255."""
    channels: Literal["rgb", "bgr"] = "rgb"
    """The order of colours. A model with one channel gets grey."""
    divisor: float = 255
    """A float input is `(pixel / divisor - mean) / std`. A uint8 input gets the pixels."""
    mean: list[float] = field(default_factory=lambda: [0.0])
    """One value, or one for each channel in the model's order."""
    std: list[float] = field(default_factory=lambda: [1.0])
    """One value, or one for each channel in the model's order."""


@dataclass(frozen=True)
class AudioSettings:
    rate: int = 16000
    """The samples a second that the model takes. Other files are resampled, and mixed to mono."""
    normalize: bool = False
    """Each recording is scaled to a mean of 0 and a variance of 1."""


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
    objectness: bool = False
    """The first score is the chance of any object, and multiplies the others, as in YOLOv5."""
    nms: float | None = None
    """Drops a box that overlaps a better one of its class by more than this."""

"""The ways in which the usual detectors lay out their outputs."""

from dataclasses import dataclass, replace

from planforge.processing.settings import DetectionSettings
from planforge.shapes.signature import Signature

_YOLO_THRESHOLD, _YOLO_IOU = 0.25, 0.7  # Ultralytics' defaults


@dataclass(frozen=True)
class KnownLayout:
    settings: DetectionSettings
    axis: int = -1  # of a box's numbers


def recognise(signature: Signature) -> KnownLayout | None:
    names = {spec.name for spec in signature.outputs}
    if {"logits", "pred_boxes"} <= names:
        return KnownLayout(DetectionSettings())
    listed = DetectionSettings(box_format="xyxy", activation="none", threshold=_YOLO_THRESHOLD)
    if names == {"boxes", "scores", "labels", "count"}:  # as `model.nms` leaves them
        named = replace(listed, boxes="boxes", scores="scores", classes="labels", count="count")
        return KnownLayout(named)
    takes_image = [len(spec.dims) for spec in signature.inputs] == [4]
    if not takes_image or [len(spec.dims) for spec in signature.outputs] != [3]:
        return None
    name, (_, rows, columns) = signature.outputs[0].name, signature.outputs[0].dims
    listed = replace(listed, boxes=name, scores=name, boxes_slice="..., :4")
    if (rows, columns) == (300, 6):  # a YOLO that needs no NMS
        return KnownLayout(
            replace(listed, scores_slice="..., 4", classes=name, classes_slice="..., 5")
        )
    dense = replace(listed, scores_slice="..., 4:", box_format="cxcywh", nms=_YOLO_IOU)
    cells = _cell_counts(signature)

    def are_candidates(size: int | str, anchors: int) -> bool:
        if isinstance(size, str):  # then only Ultralytics' name for the output tells
            return name == "output0"
        return size in [anchors * count for count in cells]

    if isinstance(rows, int) and rows > 4 and are_candidates(columns, 1):
        return KnownLayout(replace(dense, boxes_slice=":4", scores_slice="4:"), -2)
    if isinstance(columns, int) and columns > 5 and are_candidates(rows, 3):
        return KnownLayout(replace(dense, objectness=True))
    return None


def _cell_counts(signature: Signature) -> list[int]:
    """The cells of YOLO's grids, for each usual set of strides."""
    _, *dims = signature.inputs[0].dims
    height, width = dims[1:] if dims[0] in (1, 3) else dims[:2]
    if not (isinstance(height, int) and isinstance(width, int)):
        return []
    usual = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
    return [sum((height // step) * (width // step) for step in strides) for strides in usual]

"""The gate for detectors whose samples are labelled."""

import contextlib
import copy
import io
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from planforge.accuracy import intervals
from planforge.accuracy.score import Check, Pair, Score, Task
from planforge.accuracy.tasks.detections import Detections, candidates_of
from planforge.errors import ConfigError
from planforge.io.frames import Array

_LEAST_SCORE, _MOST = 0.01, 100  # COCO counts the best 100 boxes of an image


class MeanAveragePrecision(Task):
    """COCO's mAP over overlaps from 0.5 to 0.95, by pycocotools; it needs `data.annotations`"""

    metric, limit, reads, answer = "map", 0.98, Detections.reads, Detections.answer
    parts = staticmethod(Detections.parts)

    def __init__(self, bound: Check, risk: float) -> None:
        super().__init__(bound, risk)
        self._true: list[dict[str, Any]] = []
        self._found: tuple[list[dict[str, Any]], ...] = ([], [])  # the engine's, and FP32's
        self._count = 0

    def add(self, pair: Pair) -> None:
        if self.output not in pair.expected:
            return
        label, image = pair.row.label, self._count
        if not isinstance(label, dict):
            problem = f"{pair.row.origin} is not labelled with boxes."
            fix = "name the labels in data.annotations, or use `detection`, which needs none."
            raise ConfigError(f"{self.key}.metric", self.metric, problem, fix)
        self._count += 1
        for box, index, crowd in zip(
            label["boxes"], label["classes"], label["crowds"], strict=True
        ):
            self._true.append(_entry(image, box, index) | {"iscrowd": int(crowd)})
        for entries, outputs in zip(self._found, (pair.actual, pair.expected), strict=True):
            found = candidates_of(self.bound, outputs, _LEAST_SCORE).suppressed(
                self.check.detection.nms
            )
            boxes = zip(found.in_pixels(label["size"]), found.classes, found.scores, strict=True)
            for box, index, score in itertools.islice(boxes, _MOST):
                inside = box.clip(0, np.tile(label["size"], 2))
                entries.append(_entry(image, inside, index) | {"score": float(score)})

    def scores(self) -> list[Score]:
        with contextlib.redirect_stdout(io.StringIO()):  # the library reports each step
            sides = [_matched(self._true, found, self._count) for found in self._found]
            value, reference = (_mean_precision(side, np.arange(self._count)) for side in sides)
            if not reference > 0:
                note = "FP32 finds none of the labelled objects; check the labels' classes"
                return [Score(self.name, self.metric, self.output, None, self._count, note)]

            def difference(chosen: Array) -> float:
                return _mean_precision(sides[0], chosen) - _mean_precision(sides[1], chosen)

            bounds = intervals.by_jackknife(difference, self._count, reference, self.risk)
        note = f"{len(self._true)} objects"
        return [
            Score(self.name, self.metric, self.output, value, self._count, note, bounds, reference)
        ]


def _entry(image: int, box: Sequence[float], index: float) -> dict[str, Any]:
    x, y, right, bottom = map(float, box)
    sizes = {"bbox": [x, y, right - x, bottom - y], "area": max((right - x) * (bottom - y), 0)}
    return {"image_id": image, "category_id": int(index), "iscrowd": 0, **sizes}


def _matched(true: list[dict[str, Any]], found: list[dict[str, Any]], images: int) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def indexed(entries: list[dict[str, Any]]) -> Any:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image} for image in range(images)],
            "categories": [{"id": index} for index in sorted({e["category_id"] for e in true})],
            "annotations": [entry | {"id": place} for place, entry in enumerate(entries, 1)],
        }
        coco.createIndex()
        return coco

    matches = COCOeval(indexed(true), indexed(found), "bbox")
    matches.params.areaRng, matches.params.maxDets = [[0, np.inf]], [_MOST]
    matches.evaluate()
    return matches


def _mean_precision(matches: Any, chosen: Array) -> float:
    """On the images at these positions, which need not be matched again."""
    own, kept, images = copy.copy(matches), set(chosen.tolist()), len(matches.params.imgIds)
    own.evalImgs = [one if i % images in kept else None for i, one in enumerate(matches.evalImgs)]
    own.accumulate()
    known = own.eval["precision"][own.eval["precision"] >= 0]
    return float(known.mean()) if known.size else 0.0

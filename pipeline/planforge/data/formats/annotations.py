"""The objects in each image, from COCO's or YOLO's label files."""

import json
import math
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from planforge.data.formats import listing, text_files
from planforge.errors import ConfigError, PlanforgeError, choices
from planforge.processing.encoded import Placement

_Object = tuple[int, list[float], bool]  # its class, its two corners, and whether it is a crowd


class Annotations:
    def __init__(self, path: Path, classes: Sequence[str]) -> None:
        self._path, self._classes = path, classes
        self._coco = None if path.is_dir() else _read_coco(path, classes)
        texts = listing.visible(path) if path.is_dir() else []
        self._texts = {
            _yolo_key(f.relative_to(path)): f for f in texts if f.suffix.lower() == ".txt"
        }

    def check_any_fits(self, images: Sequence[Path]) -> None:
        if not any(self._entry(image) is not None for image in images):
            problem = f"it describes none of the images, such as {images[0].name}."
            fix = "name the labels of these images, or remove it."
            raise ConfigError("data.annotations", str(self._path), problem, fix)

    def lists(self, image: Path) -> bool:
        """To YOLO, an image without a file has no objects. To COCO it is of another set."""
        return self._coco is None or self._entry(image) is not None

    def label(self, image: Path, placement: Placement) -> dict[str, Any]:
        """With boxes in the pixels of the model's input."""
        entry = self._entry(image) or []
        objects = self._read_yolo(entry, placement.original) if isinstance(entry, Path) else entry
        corners = np.array([box for _, box, _ in objects]).reshape(-1, 4)
        return {
            "boxes": placement.to_input(corners).tolist(),
            "classes": [index for index, _, _ in objects],
            "crowds": [is_crowd for _, _, is_crowd in objects],
            "size": list(placement.fitted),
        }

    def _entry(self, image: Path) -> Path | list[_Object] | None:
        """By the longest end of the image's path that the labels have."""
        entries = self._texts if self._coco is None else self._coco
        parts = _yolo_key(image) if self._coco is None else _parts(image.as_posix())
        ends = (parts[start:] for start in range(len(parts)))
        return next((entries[end] for end in ends if end in entries), None)

    def _read_yolo(self, file: Path, size: tuple[int, int]) -> list[_Object]:
        objects = []
        for number, line in enumerate(text_files.lines(file), 1):
            if not line.strip():
                continue
            try:
                index, x, y, width, height = map(float, line.split())
            except ValueError:
                index = x = y = width = height = math.nan
            is_class = index.is_integer() and 0 <= index < (len(self._classes) or math.inf)
            if not (is_class and all(0 <= n <= 1.01 for n in (x, y, width, height))):
                raise PlanforgeError(
                    f"{file.name}, line {number} is {line.strip()[:60]!r}. A YOLO label is one of "
                    "the model's class numbers, then the box's centre x, centre y, width and "
                    "height as fractions of the image, with spaces between them."
                )
            corners = np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
            objects.append((int(index), (corners * np.tile(size, 2)).tolist(), False))
        return objects


def _parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/")).parts


def _yolo_key(file: Path) -> tuple[str, ...]:
    """Equal for `train/images/a.jpg` and `train/labels/a.txt`."""
    *folders, stem = _parts(file.with_suffix("").as_posix())
    return (*(name for name in folders if name not in ("images", "labels")), stem)


def _load(path: Path) -> Any:
    with text_files.open_text(path) as stream:
        return json.load(stream)


def is_coco(path: Path) -> bool:
    try:
        return {"images", "annotations", "categories"} <= set(_load(path).keys())
    except (ValueError, AttributeError, RecursionError):
        return False


def _read_coco(path: Path, classes: Sequence[str]) -> dict[tuple[str, ...], list[_Object]]:
    try:
        content = _load(path)
        places = _class_places(path, content, classes)
        objects: dict[Any, list[_Object]] = {image["id"]: [] for image in content["images"]}
        for one in content["annotations"]:
            x, y, width, height = map(float, one["bbox"])
            if not (math.isfinite(x + y + width + height) and min(width, height) >= 0):
                raise ValueError(f"a box is {one['bbox']}")
            box = [x, y, x + width, y + height]
            objects[one["image_id"]].append(
                (places[one["category_id"]], box, bool(int(one.get("iscrowd") or 0)))
            )
        return {_parts(image["file_name"]): objects[image["id"]] for image in content["images"]}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise PlanforgeError(
            f"{path.name} is not a COCO file of boxes ({error!r}). It needs `images`, "
            "`categories`, and `annotations` that refer to them by id."
        ) from None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _class_places(path: Path, content: Any, classes: Sequence[str]) -> dict[Any, int]:
    """By name. Without the model's names, in the order of their ids, as Ultralytics has them."""
    categories, used = content["categories"], {a["category_id"] for a in content["annotations"]}
    if not classes:
        return {one: place for place, one in enumerate(sorted(c["id"] for c in categories))}
    places = {_folded(name): place for place, name in enumerate(classes)}
    categories = [one for one in categories if one["id"] in used]  # some tools add a parent
    for name in (one["name"] for one in categories):
        if _folded(name) not in places:
            problem = f"{path.name} has the category {name!r}, which is not in the list."
            raise ConfigError("data.classes", classes[:8], problem, choices(name, classes))
    return {one["id"]: places[_folded(one["name"])] for one in categories}

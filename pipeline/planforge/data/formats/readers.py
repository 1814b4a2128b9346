"""A user's data, whatever its format, as checked samples."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from planforge import user_code
from planforge.data.formats import (
    arrays,
    class_folders,
    listing,
    polygraphy_files,
    synthetic,
    tables,
    text_lines,
)
from planforge.data.formats.images import ImageEncoder
from planforge.data.formats.label_values import LabelValues
from planforge.data.formats.tokenizing import TextEncoder
from planforge.data.sample import Row, Sample, checked
from planforge.data.settings import DataSettings
from planforge.errors import PlanforgeError
from planforge.locating import Locate
from planforge.shapes.signature import Signature

_END = object()


@dataclass(frozen=True)
class Reader:
    settings: DataSettings
    locate: Locate
    signature: Signature

    def read(self, path: str | None) -> Iterator[Sample]:
        samples = self._samples(
            self.locate(path) if path and self.settings.format != "random" else None
        )
        if self.settings.outputs:
            samples = _with_outputs(samples, self.locate(self.settings.outputs))
        first = None
        for sample in samples:
            rows = tuple(replace(row, label=self._labels.of(row)) for row in sample.rows)
            first = first or rows[0]
            if (first.label is None) != (rows[0].label is None):
                bare, other = (first, rows[0]) if first.label is None else (rows[0], first)
                raise PlanforgeError(
                    f"{bare.origin} has no label, unlike {other.origin}. Label all samples or none."
                )
            yield checked(replace(sample, rows=rows), self.signature)

    @property
    def _paths(self) -> list[Path]:
        """Of all sets, because a label must mean the same in each."""
        return [self.locate(path) for path in self.settings.sample_paths().values()]

    @functools.cached_property
    def _labels(self) -> LabelValues:
        def all_labels() -> Iterator[Any]:
            paths: list[Path | None] = [*self._paths] or [None]
            return (row.label for path in paths for one in self._samples(path) for row in one.rows)

        return LabelValues(self.settings.classes, all_labels)

    @functools.cached_property
    def _class_folders(self) -> dict[Path, int | str]:
        folders = (p for p in self._paths if listing.survey(p, self.settings)[0] == "images")
        return class_folders.labels(list(folders), self.settings.classes)

    def _samples(self, path: Path | None) -> Iterator[Sample]:
        settings, signature = self.settings, self.signature
        if settings.loader and settings.format != "random":
            loader = user_code.load("data.loader", settings.loader)
            return self._yielded(settings.loader, loader, [path] if path else [])
        if path is None:
            return synthetic.read(settings, signature)
        kind, files = listing.survey(path, settings)
        if kind == "arrays":
            whole = path.is_file()
            return (
                arrays.read_file(path, signature)
                if whole
                else arrays.read_folder(files, path, signature)
            )
        if kind == "script":
            return self._yielded(path.name, user_code.load_script(path, "load_data"), [])
        if kind == "polygraphy":
            saved = itertools.chain.from_iterable(map(polygraphy_files.read_inputs, files))
            return (arrays.ready_batch(feed, origin, signature) for origin, feed in saved)
        if kind == "images":
            return self._image_folder(files, path)
        return self._records(kind, files)

    def _yielded(self, name: str, loader: Any, arguments: list[Path]) -> Iterator[Sample]:
        items = user_code.call(name, lambda: iter(loader(*arguments, **self.settings.loader_args)))
        for index in itertools.count():
            item = user_code.call(name, lambda: next(items, _END))
            if item is _END:
                return
            origin = f"{name}, item {index}"
            if not isinstance(item, Mapping):
                raise PlanforgeError(
                    f"{origin} is a {type(item).__name__}. Yield {{input name: array}}."
                )
            feed = user_code.call(origin, functools.partial(_copied, item))
            yield arrays.ready_batch(feed, origin, self.signature)

    def _image_folder(self, files: list[Path], root: Path) -> Iterator[Sample]:
        encoder = ImageEncoder(self.settings.image, self.signature)
        labels, depth = self._class_folders, len(root.parts)
        for file in files:
            inside = file.parts[depth:] or (file.name,)
            label = labels.get(root / inside[0], labels.get(root.joinpath(*inside[:2])))
            yield encoder.encode(Row("/".join(inside), label), file)

    def _records(self, kind: str, files: list[Path]) -> Iterator[Sample]:
        settings = self.settings
        takes_images = any(len(spec.dims) == 4 for spec in self.signature.inputs)
        wanted = "image" if kind == "table" and takes_images else "text"
        images = ImageEncoder(settings.image, self.signature) if wanted == "image" else None
        texts = None if images else TextEncoder(settings.tokenizer, self.locate, self.signature)
        for file in files:
            for origin, record in (
                tables.read(file, settings.columns)
                if kind == "table"
                else text_lines.read(file, settings)
            ):
                for role in (wanted, "pair") if texts and "pair" in record else (wanted,):
                    if not isinstance(record.get(role), str) or not record[role].strip():
                        raise PlanforgeError(
                            f"{origin} has no {role}. Fill it in, remove the line, or name the "
                            f"right column in data.columns.{role}."
                        )
                group = record.get("group")
                row = Row(origin, record.get("label"), None if group in (None, "") else str(group))
                if images:
                    yield images.encode(
                        row, file.parent / listing.image_name(file, record["image"])
                    )
                elif texts:
                    yield texts.encode(row, record["text"].strip(), record.get("pair"))


def _copied(item: Mapping[str, Any]) -> dict[str, Any]:
    """A loader may fill the same buffer again."""
    return {name: np.asarray(values).copy() for name, values in item.items()}


def _with_outputs(samples: Iterable[Sample], path: Path) -> Iterator[Sample]:
    for sample, outputs in itertools.zip_longest(samples, polygraphy_files.read_outputs(path)):
        if sample is None or outputs is None:
            raise PlanforgeError(f"{path} and data.path differ in length. Save both in one run.")
        yield replace(sample, expected=outputs)

"""A user's data, whatever its format, as checked samples."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from planforge import user_code
from planforge.data.formats import arrays, listing, polygraphy_files, synthetic, tables, text_files
from planforge.data.formats.images import ImageEncoder
from planforge.data.formats.tokenizing import TextEncoder
from planforge.data.sample import Row, Sample, checked
from planforge.data.settings import DataSettings
from planforge.errors import ConfigError, PlanforgeError, choices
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
        labelled = None
        for sample in samples:
            rows = tuple(replace(row, label=self._label(row)) for row in sample.rows)
            labelled = rows[0].label is not None if labelled is None else labelled
            if labelled != (rows[0].label is not None):
                raise PlanforgeError(
                    f"{sample.origin} has {'no' if labelled else 'a'} label, unlike the samples "
                    "before it. Label all of them or none."
                )
            yield checked(replace(sample, rows=rows), self.signature)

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
        """A subfolder's name is the class. Names that are not numbers count in sorted order."""
        encoder = ImageEncoder(self.settings.image, self.signature)
        paths = [file.relative_to(root) if root.is_dir() else Path(file.name) for file in files]
        folders = sorted({path.parts[0] for path in paths if len(path.parts) > 1})
        named = self.settings.classes or all(name.isdecimal() for name in folders)
        labels: dict[str, Any] = {name: name if named else i for i, name in enumerate(folders)}
        for file, path in zip(files, paths, strict=True):
            label = labels.get(path.parts[0]) if len(folders) > 1 or named else None
            yield encoder.encode(Row(path.as_posix(), label), file)

    def _records(self, kind: str, files: list[Path]) -> Iterator[Sample]:
        settings = self.settings
        takes_images = any(len(spec.dims) == 4 for spec in self.signature.inputs)
        wanted = "image" if kind == "table" and takes_images else "text"
        images = ImageEncoder(settings.image, self.signature) if wanted == "image" else None
        texts = None if images else TextEncoder(settings.tokenizer, self.locate, self.signature)
        for file in files:
            for origin, record in (
                tables.read(file, settings.columns) if kind == "table" else _lines(file)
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
                    yield images.encode(row, listing.image_path(file, record["image"].strip()))
                elif texts:
                    yield texts.encode(row, record["text"].strip(), record.get("pair"))

    def _label(self, row: Row) -> Any:
        """Class names and numbers in text become numbers."""
        if not isinstance(row.label, str):
            return row.label
        text, classes = row.label.strip(), self.settings.classes
        for names in (classes, [name.lower() for name in classes]):
            if found := [name for name in (text, text.lower()) if name in names]:
                return names.index(found[0])
        if re.fullmatch(r"[+-]?[0-9]{1,18}([.,]0{1,2})?", text):
            return int(re.split("[.,]", text)[0])
        if classes and text:
            problem = f"{row.origin} has the label {text!r}, which is not in the list."
            raise ConfigError("data.classes", classes[:8], problem, choices(text, classes))
        return float(text) if re.fullmatch(r"[+-]?[0-9]*\.[0-9]+", text) else text or None


def _copied(item: Mapping[str, Any]) -> dict[str, Any]:
    """A loader may fill the same buffer again."""
    return {name: np.asarray(values).copy() for name, values in item.items()}


def _lines(path: Path) -> Iterator[tuple[str, tables.Record]]:
    """A text on each line, or a pair with a tab between them."""
    paired = None
    for number, line in enumerate(text_files.lines(path), 1):
        if parts := line.strip().split("\t") if line.strip() else []:
            origin = f"{path.name}, line {number}"
            paired = len(parts) == 2 if paired is None else paired
            if len(parts) != 1 + paired:
                raise PlanforgeError(
                    f"{origin} has {len(parts) - 1} tabs. In a .txt file every line is one text, "
                    "or every line is two with a tab between them. A table must end in .tsv."
                )
            yield origin, dict(zip(("text", "pair"), parts, strict=False))


def _with_outputs(samples: Iterable[Sample], path: Path) -> Iterator[Sample]:
    for sample, outputs in itertools.zip_longest(samples, polygraphy_files.read_outputs(path)):
        if sample is None or outputs is None:
            raise PlanforgeError(f"{path} and data.path differ in length. Save both in one run.")
        yield replace(sample, expected=outputs)

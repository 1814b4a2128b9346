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
    decoding_threads,
    listing,
    polygraphy_files,
    synthetic,
    tables,
    text_lines,
    tokenizing,
)
from planforge.data.formats.annotations import Annotations
from planforge.data.formats.label_values import LabelValues
from planforge.data.sample import Row, Sample, checked
from planforge.data.settings import DataSettings
from planforge.errors import ConfigError, PlanforgeError
from planforge.locating import Locate
from planforge.processing.description import Preparation, TextSteps
from planforge.processing.encoded import Encoded, Encoder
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
            rows = tuple(replace(row, label=self._label(row)) for row in sample.rows)
            first = first or rows[0]
            if (first.label is None) != (rows[0].label is None):
                bare, other = (first, rows[0]) if first.label is None else (rows[0], first)
                raise PlanforgeError(
                    f"{bare.origin} has no label, unlike {other.origin}. Label all samples or none."
                )
            yield checked(replace(sample, rows=rows), self.signature)

    def _label(self, row: Row) -> Any:
        return None if self.settings.ignore_labels else self._labels.of(row)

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
        if settings.annotations and kind != "images":
            problem = "it describes a folder of images, and the samples are none."
            raise ConfigError("data.annotations", settings.annotations, problem, "remove it.")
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
        if kind in ("images", "audio"):
            return self._folder(kind, files, path)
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

    def preparation(self) -> Preparation | None:
        """What turns these samples' files into inputs. Ready tensors have none."""
        paths = [] if self.settings.loader else self._paths
        kinds = (self._item_kind(listing.survey(path, self.settings)[0]) for path in paths)
        return next((self._preparation(kind) for kind in kinds if kind), None)

    @functools.cached_property
    def tokenizer(self) -> str:
        return tokenizing.as_json(tokenizing.find(self.settings.tokenizer, self.locate))

    def _item_kind(self, kind: str) -> str | None:
        """`kind` is the files'."""
        if kind != "table":
            return {"images": "image", "audio": "audio", "text": "text"}.get(kind)
        if self.settings.format == "audio":
            return "audio"
        return "image" if any(len(spec.dims) == 4 for spec in self.signature.inputs) else "text"

    def _preparation(self, item_kind: str) -> Preparation:
        settings, own = self.settings, self.settings.tokenizer
        text = TextSteps(own.max_length, own.prefix, own.lowercase, own.truncation_side)
        return Preparation(
            text if item_kind == "text" else None,
            settings.image if item_kind == "image" else None,
            settings.audio if item_kind == "audio" else None,
            tuple(settings.classes),
        )

    def _encoder(self, item_kind: str) -> Encoder:
        tokenizer = self.tokenizer if item_kind == "text" else ""
        return self._preparation(item_kind).encoder(self.signature, tokenizer)

    def _folder(self, kind: str, files: list[Path], root: Path) -> Iterator[Sample]:
        encoder, depth = self._encoder(str(self._item_kind(kind))), len(root.parts)
        objects = None
        if self.settings.annotations:
            objects = Annotations(self.locate(self.settings.annotations), self.settings.classes)
            objects.check_any_fits(files)
            files = list(filter(objects.lists, files))
        labels = {} if objects or self.settings.ignore_labels else self._class_folders

        def read(file: Path) -> Sample:
            inside = file.parts[depth:] or (file.name,)
            encoded = encoder.encode(file, "/".join(inside))
            label: Any = labels.get(root / inside[0], labels.get(root.joinpath(*inside[:2])))
            if objects and encoded.placement:
                label = objects.label(file, encoded.placement)
            return _sample(encoded, Row("/".join(inside), label))

        return decoding_threads.in_order(read, files)

    def _records(self, kind: str, files: list[Path]) -> Iterator[Sample]:
        wanted = str(self._item_kind(kind))
        encoder, items = self._encoder(wanted), self._items(kind, wanted, files)

        def read(item: tuple[Any, Row]) -> Sample:
            return _sample(encoder.encode(item[0], item[1].origin), item[1])

        return map(read, items) if wanted == "text" else decoding_threads.in_order(read, items)

    def _items(self, kind: str, wanted: str, files: list[Path]) -> Iterator[tuple[Any, Row]]:
        settings = self.settings
        for file in files:
            for origin, record in (
                tables.read(file, settings.columns)
                if kind == "table"
                else text_lines.read(file, settings)
            ):
                if wanted == "audio":  # a column such as `path` holds it, and `text` what is said
                    record = {"audio": record.get("image"), "label": record.get("text"), **record}
                roles = (wanted, "pair") if wanted == "text" and "pair" in record else (wanted,)
                for role in roles:
                    if not isinstance(record.get(role), str) or not record[role].strip():
                        raise PlanforgeError(
                            f"{origin} has no {role}. Fill it in, remove the line, or name the "
                            f"right column in data.columns.{role}."
                        )
                if wanted == "text":  # spaces around a cell are the file's, and no part of a text
                    texts = [record[role].strip() for role in roles]
                    item: Any = texts if texts[1:] else texts[0]
                else:
                    item = file.parent / listing.image_name(file, record[wanted])
                group = record.get("group")
                row = Row(origin, record.get("label"), None if group in (None, "") else str(group))
                yield item, row


def _sample(encoded: Encoded, row: Row) -> Sample:
    return Sample(encoded.feed, (row,), tuple(encoded.feed), pad_values=encoded.pad_values)


def _copied(item: Mapping[str, Any]) -> dict[str, Any]:
    """A loader may fill the same buffer again."""
    return {name: np.asarray(values).copy() for name, values in item.items()}


def _with_outputs(samples: Iterable[Sample], path: Path) -> Iterator[Sample]:
    for sample, outputs in itertools.zip_longest(samples, polygraphy_files.read_outputs(path)):
        if sample is None or outputs is None:
            raise PlanforgeError(f"{path} and data.path differ in length. Save both in one run.")
        yield replace(sample, expected=outputs)

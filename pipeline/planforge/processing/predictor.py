"""Any number of raw items, through an engine in batches that its profiles admit."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from planforge.errors import PlanforgeError
from planforge.io import records
from planforge.io.frames import Array, Arrays
from planforge.processing.answers import READERS, Answer, of_no_items
from planforge.processing.description import (
    FORMAT_VERSION,
    PROCESSING_FILE,
    TOKENIZER_FILE,
    Processing,
)
from planforge.processing.encoded import Encoded, described
from planforge.shapes.profile import Profile
from planforge.shapes.signature import Signature

# So many items wait to be sorted by length, which spares padding.
_WINDOW_ITEMS, _WINDOW_BYTES = 1024, 1 << 26

Run = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class Prediction:
    outputs: Arrays  # the item's row of each, without padding
    answer: Answer


class Predictor:
    def __init__(
        self,
        files: Mapping[str, bytes],
        signature: Signature,
        profiles: Sequence[Profile],
        batch: int | None = None,
    ) -> None:
        """`files` are the release's, by name. No call has more items than `batch`."""
        self.processing = read_processing(files, "Call `run`")
        tokenizer = files.get(TOKENIZER_FILE, b"").decode()
        self._encoder = self.processing.preparation.encoder(signature, tokenizer)
        self._signature, self._profiles, self._batch = signature, profiles, batch

    def arrays(self, items: Iterable[Any], run: Run) -> Arrays:
        return stack_predictions(self.each(items, run)) or no_rows(self.processing, self._signature)

    def each(self, items: Iterable[Any], run: Run) -> Iterator[Prediction]:
        """In the order of `items`."""
        if isinstance(items, (str, bytes, os.PathLike, Mapping)) or not isinstance(items, Iterable):
            raise PlanforgeError(
                f"`predict` takes a list of items, but what it was given is {described(items)}. "
                "Call predict([item])."
            )
        window: dict[int, Encoded] = {}
        size = 0
        for index, item in enumerate(self._encoder.encode_each(items)):
            window[index] = item
            size += sum(array.nbytes for array in item.feed.values())
            if len(window) >= _WINDOW_ITEMS or size >= _WINDOW_BYTES:
                yield from self._predict(window, run)
                window, size = {}, 0
        yield from self._predict(window, run)

    def _predict(self, window: Mapping[int, Encoded], run: Run) -> Iterator[Prediction]:
        found: dict[int, Prediction] = {}
        for profile, indexes in self._batches(window):
            feed = self._feed([window[index] for index in indexes], profile)
            outputs = run(feed)
            for row, index in enumerate(indexes):
                found[index] = self._read(feed, outputs, row, window[index])
        return (found[index] for index in window)

    def _batches(self, window: Mapping[int, Encoded]) -> Iterator[tuple[Profile, list[int]]]:
        first, padded = self._signature.inputs[0].name, self._padded
        groups: dict[Any, list[int]] = {}
        places: dict[Any, int] = {}
        for index, item in sorted(window.items(), key=lambda pair: pair[1].feed[first].shape):
            own = tuple(array.shape for array in item.feed.values())
            if own not in places:
                places[own] = self._widest_profile(item, index)
            shapes = tuple(a.shape for name, a in item.feed.items() if name not in padded)
            groups.setdefault((places[own], shapes), []).append(index)
        for (place, _), members in groups.items():
            profile = self._profiles[place]
            size = profile.shapes[first].max[0] if self.processing.stacks else 1
            size = min(size, self._batch or size)
            for start in range(0, len(members), size):
                yield profile, members[start : start + size]

    def _widest_profile(self, item: Encoded, index: int) -> int:
        misfits = [p.misfit(self._shapes([item], p)) for p in self._profiles]
        if all(misfits):
            raise PlanforgeError(
                f"item {index} fits no profile: {'. '.join(map(str, misfits))}. Cut it, or "
                "widen the profile and build again."
            )
        first = self._signature.inputs[0].name
        fitting = (place for place, misfit in enumerate(misfits) if not misfit)
        return max(fitting, key=lambda place: self._profiles[place].shapes[first].max[0])

    @property
    def _padded(self) -> tuple[str, ...]:
        return self.processing.padded if self.processing.mask else ()

    def _shapes(self, items: Sequence[Encoded], profile: Profile) -> Arrays:
        """Views of zero, shaped like the smallest batch of `profile` that holds the items."""
        shaped = {}
        for name, array in items[0].feed.items():
            least, shape = profile.shapes[name].min, list(array.shape)
            shape[0] = max(len(items), least[0])
            if name in self._padded:
                shape[1] = max(least[1], *(item.feed[name].shape[1] for item in items))
            shaped[name] = np.broadcast_to(np.zeros((), array.dtype), shape)
        return shaped

    def _feed(self, items: Sequence[Encoded], profile: Profile) -> Arrays:
        feed = {}
        for name, shaped in self._shapes(items, profile).items():
            feed[name] = np.full(shaped.shape, items[0].pad_values.get(name, 0), shaped.dtype)
            for row, item in zip(feed[name], itertools.cycle(items)):  # copies fill the batch
                row[: item.feed[name].shape[1]] = item.feed[name][0]
        return feed

    def _read(self, feed: Arrays, outputs: Arrays, row: int, item: Encoded) -> Prediction:
        processing, size, own = self.processing, len(next(iter(feed.values()))), {}
        reading = processing.reading
        # A detector's flat list of one box is no batch of one.
        is_flat = reading and reading.kind == "objects" and outputs[reading.output].ndim == 2
        for name, values in outputs.items():
            part = values[row] if values.shape[:1] == (size,) and not is_flat else values
            if processing.mask and name in processing.sequence_outputs:
                part = part[feed[processing.mask][row] != 0]
            own[name] = np.array(part)
        answer = READERS[reading.kind](reading, own, item) if reading else Answer()
        if processing.mask and processing.sequence_outputs:
            own["length"] = np.array(np.count_nonzero(feed[processing.mask][row]))
        return Prediction(own, answer)


def read_processing(files: Mapping[str, bytes], otherwise: str) -> Processing:
    if PROCESSING_FILE not in files:
        raise PlanforgeError(
            "this release holds no preprocessing: its samples were ready tensors, or an "
            f"earlier planforge built it. {otherwise}, or build it from texts, images or audio."
        )
    content = json.loads(files[PROCESSING_FILE])
    if content["format_version"] > FORMAT_VERSION:
        raise PlanforgeError(f"{PROCESSING_FILE} is of a later format. Upgrade planforge.")
    return records.parse(Processing, content)


def no_rows(processing: Processing, signature: Signature) -> Arrays:
    """The result for no items, with every array of any other. A size that varies is 0."""
    reading, specs = processing.reading, {spec.name: spec for spec in signature.outputs}
    read = specs.get(reading.output) if reading else None
    is_flat = reading and reading.kind == "objects" and read and len(read.dims) == 2
    found: Arrays = {}
    for name, spec in specs.items():
        row = [d if isinstance(d, int) else 0 for d in (spec.dims if is_flat else spec.dims[1:])]
        if processing.mask and name in processing.sequence_outputs:
            row[0] = 0
        found[name] = np.zeros([0, *row], spec.dtype)
    if processing.mask and processing.sequence_outputs:
        found["length"] = np.zeros(0, int)
    if reading:
        dims = read.dims[1:] if read else ()
        found |= of_no_items(reading, dims, bool(processing.preparation.text))
    return found


def stack_predictions(predictions: Iterable[Prediction]) -> Arrays:
    rows = [one.outputs | one.answer.arrays for one in predictions]
    return {name: _stacked([row[name] for row in rows]) for name in rows[0]} if rows else {}


def _stacked(rows: Sequence[Array]) -> Array:
    """Zeros fill the rows that are shorter than others."""
    shape = [max(sizes) for sizes in zip(*(row.shape for row in rows), strict=True)]
    stacked = np.zeros((len(rows), *shape), np.result_type(*{row.dtype for row in rows}))
    for index, row in enumerate(rows):
        stacked[index, ...][tuple(slice(size) for size in row.shape) or ...] = row
    return stacked

"""Samples in one file, read one at a time."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from planforge.data.sample import Row, Sample
from planforge.io import frames, records


class SampleFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, samples: Iterable[Sample]) -> None:
        with self.path.open("wb") as stream:
            _write(stream, samples)

    def __iter__(self) -> Iterator[Sample]:
        with self.path.open("rb") as stream:
            while stream.peek(1):
                yield _sample(*frames.read(stream))

    def pick(self, positions: Iterable[int]) -> Iterator[Sample]:
        """The samples at these positions, in this order."""
        with self.path.open("rb") as stream:
            offsets = []
            while stream.peek(1):
                offsets.append(stream.tell())
                frames.skip(stream)
            for position in positions:
                stream.seek(offsets[position])
                yield _sample(*frames.read(stream))


@contextlib.contextmanager
def spooled(samples: Iterable[Sample], folder: Path) -> Iterator[Callable[[], Iterator[Sample]]]:
    """Yields a function that reads them again. The file has no name, so a kill leaves nothing."""
    with tempfile.TemporaryFile(dir=folder) as stream:
        _write(stream, samples)

        def read() -> Iterator[Sample]:
            stream.seek(0)
            while stream.peek(1):
                yield _sample(*frames.read(stream))

        yield read


def _write(stream: BinaryIO, samples: Iterable[Sample]) -> None:
    for sample in samples:
        header = [records.plain(sample.rows), sample.batched, sample.pad_values]
        frames.write(stream, header, [sample.feed, sample.expected])


def _sample(header: list, groups: list[frames.Arrays]) -> Sample:  # type: ignore[type-arg]
    rows, batched, pad_values = header
    return Sample(groups[0], tuple(Row(**r) for r in rows), tuple(batched), groups[1], pad_values)

"""Samples in one file, read one at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from planforge.data.sample import Row, Sample
from planforge.io import frames, records


class SampleFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, samples: Iterable[Sample]) -> None:
        with self.path.open("wb") as stream:
            for sample in samples:
                header = [records.plain(sample.rows), sample.batched, sample.pad_values]
                frames.write(stream, header, [sample.feed, sample.expected])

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


def _sample(header: list, groups: list[frames.Arrays]) -> Sample:  # type: ignore[type-arg]
    rows, batched, pad_values = header
    return Sample(groups[0], tuple(Row(**r) for r in rows), tuple(batched), groups[1], pad_values)

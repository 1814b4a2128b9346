"""Several callers' requests in one batch, each with the answer that it would get alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from planforge.backends.packer import extended
from planforge.backends.protocol import DeviceFault
from planforge.errors import PlanforgeError
from planforge.io.frames import Array, Arrays
from planforge.runtime.manifest import Manifest
from planforge.shapes.profile import Profile
from planforge.shapes.signature import Signature

Request = TypeVar("Request")
Outcome = Arrays | Exception


def each_outcome(
    together: Callable[[Sequence[Request]], list[Arrays]], requests: Sequence[Request]
) -> list[Outcome]:
    """A batch that fails is halved until the requests at fault are alone."""
    try:
        return list(together(requests))
    except DeviceFault:
        raise
    except Exception as error:  # one request may even find a bug of ours, or a library's
        if len(requests) == 1:
            return [error]
    half = len(requests) // 2
    return each_outcome(together, requests[:half]) + each_outcome(together, requests[half:])


def refuse_nan(outputs: Iterable[Array]) -> None:
    """Packed sequences share a row, where an attention weight of 0 does not keep a NaN out."""
    if any(np.isnan(array).any() for array in outputs):
        raise PlanforgeError("a NaN may have spread from one request to another.")


class Joiner:
    """For a model whose inputs and outputs all start with the batch."""

    def __init__(self, manifest: Manifest, run: Callable[[Arrays], Arrays]) -> None:
        self._signature = Signature(manifest.inputs, manifest.outputs)
        self._profiles, self._packing, self._run = manifest.profiles, manifest.packing, run
        self._padded = manifest.paddable_inputs
        self._fills = manifest.has_independent_rows
        self._spreads_nan = manifest.packing is not None or manifest.may_share_ranges

    def outcomes(self, feeds: Sequence[Arrays]) -> list[Outcome]:
        found: dict[int, Outcome] = {}
        for indexes in self._batches(feeds):
            outcomes = each_outcome(self._together, [feeds[index] for index in indexes])
            found.update(zip(indexes, outcomes, strict=True))
        return [found[index] for index in range(len(feeds))]

    def _batches(self, feeds: Sequence[Arrays]) -> Iterator[list[int]]:
        groups: dict[Any, list[int]] = {}
        for index, feed in enumerate(feeds):
            if self._may_join(feed):
                key = [a.shape[1 + (name in self._padded) :] for name, a in sorted(feed.items())]
                groups.setdefault(tuple(key), []).append(index)
            else:
                yield [index]
        for members in groups.values():
            members.sort(key=lambda index: self._length(feeds[index]))
            while members:
                sizes = range(len(members), 1, -1)
                fitting = (n for n in sizes if self._fit([feeds[i] for i in members[:n]]))
                size = next(fitting, 1)
                yield members[:size]
                del members[:size]

    def _is_sound(self, feed: Arrays) -> bool:
        """Joining or padding would hide that its inputs disagree in size."""
        try:
            self._signature.sizes(feed)
        except PlanforgeError:
            return False
        lengths = {feed[name].shape[1] for name in self._padded}
        return len(lengths) < 2 and all(array.size for array in feed.values())

    def _may_join(self, feed: Arrays) -> bool:
        """Integer outputs, or integers on the way, would not show that a NaN has spread."""
        floats = (a for a in feed.values() if self._spreads_nan and a.dtype.kind == "f")
        return self._is_sound(feed) and all(np.isfinite(array).all() for array in floats)

    def _length(self, feed: Arrays) -> int:
        return int(feed[self._padded[0]].shape[1]) if self._padded else 0

    def _fit(self, feeds: Sequence[Arrays]) -> tuple[int, int] | None:
        """The rows and the length of the smallest batch that holds these and fits a profile."""
        rows, length = sum(map(_rows, feeds)), max(map(self._length, feeds))

        def within(profile: Profile) -> tuple[int, int] | None:
            least = {name: allowed.min for name, allowed in profile.shapes.items()}
            size = max([rows, *(shape[0] for shape in least.values() if self._fills)])
            longest = max([length, *(least[name][1] for name in self._padded)])
            for name, array in feeds[0].items():
                rest = (longest, *array.shape[2:]) if name in self._padded else array.shape[1:]
                if not profile.shapes[name].holds((size, *rest)):
                    return None
            return size, longest

        return min(filter(None, map(within, self._profiles)), default=None)

    def _together(self, feeds: Sequence[Arrays]) -> list[Arrays]:
        fit = self._fit(feeds) if self._is_sound(feeds[0]) else None
        if fit is None:  # `run` says what is wrong
            return [self._run(feed) for feed in feeds]
        size, length = fit
        batch = {}
        for name in feeds[0]:
            parts = [extended(f[name], length) if name in self._padded else f[name] for f in feeds]
            joined = np.concatenate(parts) if len(parts) > 1 else parts[0]
            # Copies fill a batch that is smaller than the profile's least.
            batch[name] = joined if len(joined) == size else joined[np.arange(size) % len(joined)]
        outputs = self._run(batch)
        if len(feeds) > 1 and self._packing:
            refuse_nan(outputs.values())
        return list(self._split(outputs, size, feeds))

    def _split(self, outputs: Arrays, size: int, feeds: Sequence[Arrays]) -> Iterator[Arrays]:
        for name, array in outputs.items():
            if len(array) != size:
                raise PlanforgeError(
                    f"output {name!r} has {len(array)} rows for a batch of {size}, so it cannot "
                    "be shared out. Serve this model with `max_batch_size: 0`."
                )
        by_token = self._packing.outputs if self._packing and self._padded else ()
        start = 0
        for feed in feeds:
            rows, length = slice(start, start := start + _rows(feed)), self._length(feed)
            yield {n: a[rows, :length] if n in by_token else a[rows] for n, a in outputs.items()}


def _rows(feed: Arrays) -> int:
    return len(next(iter(feed.values())))

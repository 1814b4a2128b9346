"""Inputs whose values follow a size: positions, lengths and indices. Their names play no part."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from planforge.io.frames import Array, Arrays
from planforge.shapes.signature import Shape

Axis = tuple[str, int]


@dataclass(frozen=True)
class Follows:
    """A number that is an axis's size, divided by `over`, plus `plus`."""

    axis: Axis
    plus: int
    over: int = 1

    def at(self, shapes: Mapping[str, Shape]) -> int:
        return max(shapes[self.axis[0]][self.axis[1]] // self.over + self.plus, 0)


@dataclass(frozen=True)
class Positions:
    axis: int
    step: float
    start: float | Follows  # such as the length of a cache
    certain: bool

    def fill(self, like: Array, shapes: Mapping[str, Shape]) -> Array:
        start = self.start.at(shapes) if isinstance(self.start, Follows) else self.start
        line = start + self.step * np.arange(like.shape[self.axis])
        line = line.reshape(-1, *[1] * (like.ndim - 1 - self.axis))
        return np.broadcast_to(line, like.shape).astype(like.dtype, order="C")


@dataclass(frozen=True)
class Bounded:
    """Lengths, or indices into an axis."""

    limit: Follows
    certain: bool

    def scaled(self, array: Array, feed: Arrays, shapes: Mapping[str, Shape]) -> Array:
        """The largest reaches the limit, and the others keep their share of it."""
        old = self.limit.at({name: values.shape for name, values in feed.items()})
        new = self.limit.at(shapes)
        shares = np.ceil(array.astype(np.float64) * new / max(old, 1))
        return np.where(array == array.max(initial=0), new, shares).astype(array.dtype)


def positions(name: str, feeds: Sequence[Arrays], shapes: Mapping[str, Shape]) -> Positions | None:
    """An input that counts up along an axis, apart from any padding and fresh starts."""
    feeds = [feed for feed in feeds if feed[name].size]
    if not feeds or feeds[0][name].dtype.kind == "b" or feeds[0][name].ndim > 3:
        return None
    arrays = [feed[name].astype(np.float64) for feed in feeds]
    for axis in reversed(range(arrays[0].ndim)):
        if (step := _step(arrays, axis)) is None:
            continue
        starts = [_start(array, axis, step) for array in arrays]
        known = [(f, s) for f, s in zip(feeds, starts, strict=True) if s is not None]
        firsts = [start for _, start in known]
        cache = _followed(name, [feed for feed, _ in known], firsts, shapes)
        regular = step == 1 and (cache is not None or len(set(firsts)) == 1)
        return Positions(axis, step, cache or min(firsts), regular and (axis > 0 or len(known) > 2))
    # A decoder's steps have one position each, so only the cache's length shows what they are.
    if arrays[0].ndim > 1 and shapes[name][-1] > 1 and all(a.shape[-1] == 1 for a in arrays):
        cache = _followed(name, feeds, [array.max() for array in arrays], shapes)
        return Positions(arrays[0].ndim - 1, 1, cache, certain=False) if cache else None
    return None


def _step(arrays: Sequence[Array], axis: int) -> float | None:
    changes = [np.moveaxis(np.diff(array, axis=axis), axis, -1) for array in arrays]
    moves = np.concatenate([change[change != 0] for change in changes])
    step = float(np.median(moves)) if moves.size else 0
    if step <= 0 or np.isclose(moves, step, rtol=1e-3).mean() < 2 / 3:
        return None
    regular = [np.isclose(change, step, rtol=1e-3) for change in changes]
    # Token types also rise by one, but only once.
    return step if any((one[..., 1:] & one[..., :-1]).any() for one in regular) else None


def _start(array: Array, axis: int, step: float) -> float | None:
    """Where the row that gets furthest would have begun. None if no row shows it."""
    lines = np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])
    if lines.shape[1] == 1:
        return float(lines.max())
    rising = np.isclose(np.diff(lines), step, rtol=1e-3)
    counting = rising.any(axis=1)
    firsts = lines[np.arange(len(lines)), rising.argmax(axis=1)][counting]
    return float(firsts.max()) if firsts.size else None


def bounded(name: str, feeds: Sequence[Arrays], shapes: Mapping[str, Shape]) -> Bounded | None:
    """Whole numbers that never exceed an axis of another input."""
    feeds = [feed for feed in feeds if feed[name].size]
    arrays = [feed[name] for feed in feeds]
    if not feeds or arrays[0].dtype.kind == "b" or arrays[0].ndim > 2:
        return None
    if any((array < 0).any() or (array != array.round()).any() for array in arrays):
        return None
    tops = [int(array.max()) for array in arrays]
    if limit := _followed(name, feeds, tops, shapes):
        return Bounded(limit, certain=len(set(tops)) > 2)
    # Rows that are padded to a common length seldom reach it.
    shares = {
        axis: max(top / size for top, size in zip(tops, sizes, strict=True))
        for axis, sizes in _other_axes(name, feeds, shapes)
        if all(top <= size > 0 for top, size in zip(tops, sizes, strict=True))
    }
    axis = max(shares, key=shares.__getitem__, default=None)
    if axis is None or shares[axis] < 0.5 or max(tops) < 2:
        return None
    return Bounded(Follows(axis, 0 if min(a.min() for a in arrays) else -1), certain=False)


def _followed(
    name: str, feeds: Sequence[Arrays], numbers: Sequence[float], shapes: Mapping[str, Shape]
) -> Follows | None:
    found = []
    for axis, sizes in _other_axes(name, feeds, shapes):
        for over in {1, max(round(max(sizes) / max(*numbers, 1)), 1)}:
            gaps = {number - size // over for number, size in zip(numbers, sizes, strict=True)}
            # A number that never varies must equal the size, and 1 or 2 may do so by chance.
            equal = gaps == {0} and over == 1 and sizes[0] not in (1, 2)
            telling = len(set(numbers)) > 1 or equal
            if len(gaps) == 1 and telling:
                found.append(Follows(axis, int(gaps.pop()), over))
    return min(found, key=lambda one: (one.over, abs(one.plus)), default=None)


def _other_axes(
    name: str, feeds: Sequence[Arrays], shapes: Mapping[str, Shape]
) -> Iterator[tuple[Axis, list[int]]]:
    """The axes that are not fixed and that this input lacks, with their sizes in the samples."""

    def sizes(axis: Axis) -> list[int]:
        return [*(feed[axis[0]].shape[axis[1]] for feed in feeds), shapes[axis[0]][axis[1]]]

    own = [sizes((name, index)) for index in range(feeds[0][name].ndim)]
    for other, array in feeds[0].items():
        for index in range(array.ndim):
            if (found := sizes((other, index))) not in own and len(set(found)) > 1:
                yield (other, index), found[:-1]

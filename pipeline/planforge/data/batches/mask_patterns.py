"""Inputs of two values that mark parts of a sequence: masks of any convention, and token types."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planforge.io.frames import Array
from planforge.shapes.signature import Shape


@dataclass(frozen=True)
class Pattern:
    has_rows_first: bool  # and not the sequence
    shown: float | None  # the value on tokens, if the samples tell
    future: float | None  # the value above the diagonal of a causal mask

    def stretched(self, array: Array, shape: Shape) -> Array:
        """Each part keeps its share. Repeating would put padding between the tokens."""
        if self.future is not None:
            array = array[..., -1:, :]  # the last query sees every key that is not padding
        for axis, size in enumerate(shape):
            array = array.take(np.arange(size) * array.shape[axis] // max(size, 1), axis)
        return array

    def completed(self, array: Array) -> Array:
        """The first row has no padding, so it reaches the full length, and no row is empty."""
        array = array.copy()
        if self.shown is not None:
            rows = array if self.has_rows_first else array.T
            empty = ~(rows == self.shown).any(axis=tuple(range(1, rows.ndim)))
            rows[:1] = rows[empty] = self.shown
        if self.future is not None:
            array[..., _future(array)] = self.future
        return array


def pattern(arrays: Sequence[Array]) -> Pattern | None:
    values: set[float] = set()
    for array in arrays:
        if array.ndim < 2 or not array.size:
            return None
        low, high = array.min(), array.max()
        values |= {low.item(), high.item()}
        if len(values) > 2 or ((array != low) & (array != high)).any():
            return None
    if len(values) < 2:
        return None
    last = arrays[0].ndim - 1
    if all(a.shape[-2] <= a.shape[-1] if last > 1 else len(a) == a.shape[1] for a in arrays):
        above = {value for a in arrays for value in np.unique(a[..., _future(a)]).tolist()}
        if len(above) == 1:
            return Pattern(last > 1, (values - above).pop(), above.pop())
    for axis in (1, 0) if last == 1 else (last,):
        if all(np.count_nonzero(np.diff(a, axis=axis), axis).max() <= 1 for a in arrays):
            return Pattern(axis > 0, _shown([a if axis else a.T for a in arrays], values), None)
    return None


def _future(array: Array) -> Array:
    queries, keys = array.shape[-2:]
    return ~np.tri(queries, keys, max(keys - queries, 0), dtype=bool)


def _shown(arrays: Sequence[Array], values: set[float]) -> float | None:
    """No row is all padding, so a row of one value is all tokens."""
    if min(values) < -1:  # an additive mask
        return max(values)
    uniform = {row.flat[0].item() for a in arrays for row in a if row.min() == row.max()}
    return uniform.pop() if len(uniform) == 1 else None

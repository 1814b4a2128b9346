"""An engine's outputs beside the reference's, a sample at a time."""

from collections.abc import Iterator, Mapping

import numpy as np

from planforge.accuracy.score import Pair, Unsound
from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.data.sets.split import row_keys
from planforge.io.frames import Array, Arrays
from planforge.shapes.signature import format_shape


def pairs(
    batch: Sample, outputs: Arrays, layout: Layout, listed: Mapping[str, str], keyed: bool = True
) -> Iterator[Pair]:
    """`listed` maps each output that is a list of detections to the output with their boxes.

    Unless they are `keyed`, which hashes every input, pairs do not tell repeated samples apart.
    """
    size = next((len(array) for array in batch.feed.values() if array.ndim), 1)
    by_row = {}
    for name, expected in batch.expected.items():
        by_row[name] = expected.shape[:1] == (size,) and size >= len(batch.rows)
        if name in listed:
            by_row[name] &= batch.expected[listed[name]].ndim == 3
        _check_form(
            name, outputs.get(name), expected, batch, int(by_row[name]) if name in listed else None
        )
    keys = row_keys(batch, layout) if keyed else [""] * len(batch.rows)
    for index, (row, key) in enumerate(zip(batch.rows, keys, strict=True)):
        pair = Pair(row, f"{key} {row.group}", {}, {})
        for name, expected in batch.expected.items():
            both = [outputs[name], expected]
            if by_row[name]:
                both = [layout.real_part(name, values, batch.feed, index) for values in both]
            elif index:  # an output without a batch axis counts once, whole
                continue
            pair.actual[name], pair.expected[name] = _finite(name, row.origin, *both)
        yield pair


def _check_form(
    name: str, actual: Array | None, expected: Array, batch: Sample, free_axis: int | None
) -> None:
    if actual is None:
        raise Unsound(name, "the engine did not return this output")
    ours, theirs = (
        (a.dtype, a.ndim, [n for axis, n in enumerate(a.shape) if axis != free_axis])
        for a in (actual, expected)
    )
    if ours != theirs:
        found, wanted = (f"{a.dtype}{format_shape(a.shape)}" for a in (actual, expected))
        raise Unsound(name, f"it is {found} instead of {wanted} for {batch.origin}")


def _finite(name: str, origin: str, actual: Array, expected: Array) -> tuple[Array, Array]:
    if actual.dtype.kind != "f" or (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return actual, expected
    if np.isnan(expected).any():
        raise Unsound(name, f"bad reference data: the FP32 model gives NaN for {origin}")
    # A model may mask with infinity. The engine must then do exactly the same.
    infinite = np.isinf(expected)
    same = actual.shape == expected.shape and (actual == expected)[infinite].all()
    if not (same and np.isfinite(actual[~infinite]).all()):
        raise Unsound(name, f"NaN or infinity differs from the reference for {origin}")
    largest = min(float(np.finfo(expected.dtype).max), 1e30)
    ours, theirs = (np.nan_to_num(a, posinf=largest, neginf=-largest) for a in (actual, expected))
    return ours, theirs

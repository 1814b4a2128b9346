"""The corners that only a packed engine has, as its rows depend on the mask's values."""

import numpy as np

from planforge.data.batches import batching
from planforge.data.sample import Sample
from planforge.graph.reference import Reference
from planforge.shapes.packing import Packing


def packed_corners(
    corners: dict[str, Sample], packing: Packing, reference: Reference
) -> dict[str, Sample]:
    """The largest corner in the most rows, and in the fewest."""
    if not (corners and reference.exists):
        return {}
    name = max(corners, key=lambda name: corners[name].feed[packing.mask].size)
    largest = corners[name]
    changed = {
        "without padding": _without_padding(largest, packing),
        "nearly all padding": _in_one_row(largest, packing),
    }
    return {
        f"{name} {what}": batching.with_expected(batch, reference)
        for what, batch in changed.items()
        if not np.array_equal(batch.feed[packing.mask], largest.feed[packing.mask])
    }


def _without_padding(batch: Sample, packing: Packing) -> Sample:
    """Each sequence is repeated over its padding, so that the model sees only real tokens."""
    mask = batch.feed[packing.mask]
    sources = [np.resize(np.flatnonzero(row) if row.any() else [0], len(row)) for row in mask]
    rows = np.arange(len(mask))[:, None]
    full = {name: batch.feed[name][rows, sources] for name in packing.inputs}
    return Sample(batch.feed | full | {packing.mask: np.ones_like(mask)}, batch.rows)


def _in_one_row(batch: Sample, packing: Packing) -> Sample:
    """The shortest texts stay whole, and the others keep one token.

    Those are not scored: a stump is nonsense to the model, and its tiny outputs magnify rounding.
    """
    real = batch.feed[packing.mask] != 0
    size, length = real.shape
    order = np.argsort(real.sum(axis=1), kind="stable")
    real = real[order]
    whole = max(int(np.count_nonzero((real.sum(axis=1) - 1).cumsum() <= length - size)), 1)
    real[whole:] &= real[whole:].cumsum(axis=1) == 1
    feed = {n: a[order] if a.shape[:1] == (size,) else a for n, a in batch.feed.items()}
    feed[packing.mask] = feed[packing.mask] * real
    return Sample(feed, tuple(batch.rows[index] for index in order[:whole]))

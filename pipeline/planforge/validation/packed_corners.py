"""The corners that only a packed engine has, as its rows depend on the mask's values."""

import numpy as np

from planforge.data.batches import batching
from planforge.data.sample import Sample
from planforge.graph.reference import Reference
from planforge.shapes.packing import Packing

_FEWEST_TOKENS = 2


def packed_corners(
    corners: dict[str, Sample], packing: Packing, reference: Reference
) -> dict[str, Sample]:
    """The largest corner in the most rows, and in the fewest."""
    if not (corners and reference.exists):
        return {}
    name = max(corners, key=lambda name: corners[name].feed[packing.mask].size)
    largest = corners[name]
    mask = largest.feed[packing.mask]
    real = mask != 0
    # Each sequence is repeated over its padding, so that the model sees only real tokens.
    sources = [np.resize(np.flatnonzero(row) if row.any() else [0], len(row)) for row in real]
    rows = np.arange(len(mask))[:, None]
    full = {n: largest.feed[n][rows, sources] for n in packing.inputs}
    changes = {
        "without padding": full | {packing.mask: np.ones_like(mask)},
        "nearly all padding": {packing.mask: mask * (real.cumsum(axis=1) <= _FEWEST_TOKENS)},
    }
    return {
        f"{name} {what}": batching.with_expected(
            Sample(largest.feed | own, largest.rows), reference
        )
        for what, own in changes.items()
        if not np.array_equal(own[packing.mask], mask)
    }

"""Whether a mask's zeros are padding, found by changing the inputs under them.

The gates leave padding out, so a mistake here would hide an engine's errors.
"""

from collections.abc import Sequence

import numpy as np

from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.graph.reference import Reference, ReferenceFailed
from planforge.io.frames import Array, Arrays


class _Trial:
    """A sample under a mask, before and after the other inputs change at some `positions`."""

    def __init__(
        self, layout: Layout, feed: Arrays, real: Array, positions: Array, reference: Reference
    ) -> None:
        mask = str(layout.mask)
        feed = feed | {mask: real.astype(feed[mask].dtype)}
        changed = {name: _changed(feed[name], positions) for name in layout.padded if name != mask}
        self._before = reference.run(feed, "a trial of the mask")
        self._after = reference.run(feed | changed, "a trial of the mask")

    def moves(self, output: str, where: Array) -> bool:
        """An output without a value for each position counts whole."""
        before, after = self._before[output], self._after[output]
        if before.shape != after.shape:
            return True
        if before.shape[:2] == where.shape:
            before, after = before[where], after[where]
        before, after = before.astype(np.float64), after.astype(np.float64)
        scale = np.abs(before[np.isfinite(before)]).max(initial=0)
        return not np.allclose(before, after, rtol=0, atol=1e-5 * scale, equal_nan=True)

    def moves_any(self, where: Array) -> bool:
        return any(self.moves(output, where) for output in self._before)


def _changed(array: Array, positions: Array) -> Array:
    """Integers stay among those that the sample has, as they may index a table."""
    if array.dtype.kind == "f":
        other = array + np.random.default_rng(0).random(array.shape) * (array.std() or 1)
    else:
        other = np.where(array == array.max(), array.min(), array.max())
    result = array.copy()
    result[positions] = other[positions]
    return result


def is_inverted(layout: Layout, probes: Sequence[Sample], reference: Reference) -> bool:
    """Whether a position counts for more under a zero than under a one."""
    masks = [probe.feed[str(layout.mask)] for probe in probes]
    if any(mask.all(axis=1).any() for mask in masks):  # that row would be all padding
        return False
    one = np.zeros(masks[0].shape, bool)
    one[:, (masks[0].shape[1] - 1) // 2] = True
    try:
        under_zero = _Trial(layout, probes[0].feed, ~one, one, reference)
        under_one = _Trial(layout, probes[0].feed, one, one, reference)
    except ReferenceFailed:
        return False
    return any(under_zero.moves_any(at) and not under_one.moves_any(at) for at in (~one, one))


def padded_outputs(
    layout: Layout, outputs: Sequence[str], probes: Sequence[Sample], reference: Reference
) -> tuple[str, ...]:
    """Those of `outputs` for which a zero in the mask demonstrably takes a position out."""
    if not outputs:
        return ()
    mask = str(layout.mask)
    feed = max((probe.feed for probe in probes), key=lambda f: (f[mask] != 0).sum(axis=1).max())
    real = feed[mask] != 0
    rank, count = real.cumsum(axis=1), real.sum(axis=1, keepdims=True)
    shown: set[str] = set()
    # A model that counts the ones can hide only the last token. To a causal one that is no change.
    for chosen in (count, (count + 1) // 2):
        hidden = real & (rank == chosen) & (count > 1)
        rest = real & ~hidden
        try:
            masked = _Trial(layout, feed, rest, ~rest, reference)
            unmasked = _Trial(layout, feed, real, hidden, reference)
        except ReferenceFailed:
            continue
        for name in outputs:
            stops_spreading = unmasked.moves(name, rest)
            is_blanked = unmasked.moves(name, hidden) and not masked.moves(name, ~rest)
            if not masked.moves(name, rest) and (stops_spreading or is_blanked):
                shown.add(name)
        if shown.issuperset(outputs):
            break
    return tuple(name for name in outputs if name in shown)

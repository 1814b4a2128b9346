"""The row-leak check, on the batch that can show most."""

import functools
import math

import numpy as np

from planforge.accuracy import row_leaks
from planforge.backends.protocol import EngineSpec
from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.graph.reference import Reference, ReferenceFailed
from planforge.io.frames import Array
from planforge.runtime.manifest import GateResult
from planforge.workers.client import ENGINE_FAULTS, LoadedEngine

_ROWS_ALONE = 4
_ROUNDING = 1e-3


def judge_rows(
    derived: dict[str, Sample],
    layout: Layout,
    engine: LoadedEngine,
    reference: Reference,
    spec: EngineSpec,
) -> list[GateResult]:
    """On the corner with the most rows, unless the model's own rows affect each other."""
    name = max(derived, key=lambda name: len(derived[name].rows), default=None)
    if name is None or len(derived[name].rows) < 2:
        return []

    def model_mixes_rows() -> bool:
        """Asked only after a failure, as the reference is slow."""
        run = functools.partial(reference.run, what=name)
        try:
            own = row_leaks.judge(derived[name], layout, run, name) if reference.exists else []
        except ReferenceFailed:
            return True
        return any(result.value is None or result.value > row_leaks.LIMIT / 30 for result in own)

    mask = spec.packs.mask if spec.packs else None
    try:
        results = row_leaks.judge(derived[name], layout, engine.run, name, mask)
    except ENGINE_FAULTS:
        if not model_mixes_rows():
            raise
        return []
    if not all(result.passed for result in results):
        return [] if model_mixes_rows() else results
    # A pass lets a server join requests, but says nothing of integers, or of the batch's size.
    return results if layout.composable or _is_same_alone(derived[name], reference) else []


def _is_same_alone(batch: Sample, reference: Reference) -> bool:
    """Whether the model gives a row what it gets in this batch."""
    size = len(batch.rows)
    by_row = {n: a for n, a in batch.expected.items() if a.shape[:1] == (size,)}
    for row in range(0, size, math.ceil(size / _ROWS_ALONE)):
        own = slice(row, row + 1)
        feed = {n: a[own] if a.shape[:1] == (size,) else a for n, a in batch.feed.items()}
        try:
            alone = reference.run(feed, what=batch.rows[row].origin)
        except ReferenceFailed:  # its batch size is fixed
            return True
        if not all(_is_close(alone[name], whole[own]) for name, whole in by_row.items()):
            return False
    return True


def _is_close(first: Array, second: Array) -> bool:
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    rounding = _ROUNDING * float(np.abs(second[np.isfinite(second)]).max(initial=0))
    return np.allclose(first, second, rtol=0, atol=rounding, equal_nan=True)

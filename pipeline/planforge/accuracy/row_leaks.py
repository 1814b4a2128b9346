"""Whether a row's outputs depend on the other rows of its batch.

A leak of 1% drowns in an engine's rounding error. But at one shape that error is the same from run
to run, so a row must not change when only its neighbours do.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from planforge import losses, progress
from planforge.accuracy import magnitudes, pairing, verdicts
from planforge.accuracy.score import Score, Unsound
from planforge.accuracy.settings import CheckSettings
from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.io.frames import Array, Arrays
from planforge.runtime.manifest import GateResult

LIMIT = 0.003
_LEAST_SPREAD = 0.25  # of the outputs' size, so that rows which are alike do not magnify rounding

Run = Callable[[Arrays], Arrays]


def judge(
    batch: Sample, layout: Layout, run: Run, on: str, packed_by: str | None = None
) -> list[GateResult]:
    """A result for each float output that has a row for each sample.

    Where rows are `packed_by` a mask, that decides where they lie and so how they are rounded.
    It therefore stays as it is.
    """
    size, mask = len(batch.rows), {packed_by: batch.feed[packed_by]} if packed_by else {}

    def rows(feed: Arrays) -> Arrays:
        found = run(feed).items()
        return {n: a.copy() for n, a in found if a.dtype.kind == "f" and a.shape[:1] == (size,)}

    first = replace(batch, expected=rows(batch.feed))
    spreads = {name: _spread(values) for name, values in first.expected.items()}

    def changes(kept: Array, feed: Arrays) -> Iterator[tuple[str, float, str]]:
        for index, pair in enumerate(pairing.pairs(first, rows(feed), layout, {}, keyed=False)):
            for name in pair.expected if kept[index] else ():
                ours, theirs = (magnitudes.widened(s[name]) for s in (pair.actual, pair.expected))
                yield name, losses.rms(ours - theirs) / spreads[name], pair.row.origin

    try:
        noise = list(changes(np.ones(size, bool), batch.feed))
        mixtures = _mixtures(batch.feed, size)
        title, count = "checking that no row affects another", 2 * (size - 1).bit_length()
        shown = progress.track(mixtures, title, count)
        moved = [change for kept, feed in shown for change in changes(kept, feed | mask)]
    except Unsound as error:
        score = Score("row_leak", "relative", error.output, None, size, str(error))
        return [verdicts.judge(score, None, on, False)]
    results = []
    for output in spreads if moved else ():
        value, origin = max((value, origin) for name, value, origin in moved if name == output)
        limit = max(LIMIT, *(3 * value for name, value, _ in noise if name == output))
        note = f"{origin} changes with the other rows of its batch" if value > limit else ""
        score = Score("row_leak", "relative", output, value, size, note)
        results.append(verdicts.judge(score, CheckSettings(limit=limit), on, False))
    return results


def judge_overlap(
    runs: Iterable[tuple[Sample, Arrays, Arrays, Arrays]], layout: Layout, on: str
) -> list[GateResult]:
    """Other calls must not change a row either. Each batch has run twice alone, then among them."""
    noise, moved, rows = dict[str, float](), dict[str, float](), 0
    try:
        for batch, alone, again, overlapping in runs:
            first, rows = replace(batch, expected=alone), rows + len(batch.rows)
            spreads = {name: _spread(np.atleast_1d(a)) for name, a in alone.items() if a.size}
            for worst, outputs in ((noise, again), (moved, overlapping)):
                for pair in pairing.pairs(first, outputs, layout, {}, keyed=False):
                    for name in pair.expected.keys() & spreads.keys():
                        gap = magnitudes.widened(pair.actual[name]) - pair.expected[name]
                        worst[name] = max(worst.get(name, 0), losses.rms(gap) / spreads[name])
    except Unsound as error:
        score = Score("overlap", "relative", error.output, None, rows, str(error))
        return [verdicts.judge(score, None, on, False)]
    results = []
    for output, value in sorted(moved.items()):
        limit = max(LIMIT, 3 * noise[output])
        note = "a call's outputs change when others overlap it" if value > limit else ""
        score = Score("overlap", "relative", output, value, rows, note)
        results.append(verdicts.judge(score, CheckSettings(limit=limit), on, False))
    return results


def _mixtures(feed: Arrays, size: int) -> Iterator[tuple[Array, Arrays]]:
    """Batches in which some rows are kept. For any two rows, one keeps the first alone."""
    places = np.arange(size)
    for bit in range((size - 1).bit_length()):
        for kept in (places >> bit & 1 == 0, places >> bit & 1 == 1):
            order, others = places.copy(), places[~kept]
            order[others] = (others + 1 + bit % (size - 1)) % size
            yield kept, {n: a[order] if a.shape[:1] == (size,) else a for n, a in feed.items()}


def _spread(values: Array) -> float:
    """How much rows typically differ."""
    values = magnitudes.widened(np.nan_to_num(values, posinf=0, neginf=0))
    if (huge := magnitudes.huge_values(values)) is not None:
        values = np.where(huge, 0, values)
    between = losses.rms(values - np.roll(values, 1, axis=0))
    return max(between, _LEAST_SPREAD * losses.rms(values), 1e-12)

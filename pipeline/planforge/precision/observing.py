"""Activation statistics, in one pass over the calibration set, a sample at a time."""

import functools
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from planforge.data.layout import Layout
from planforge.data.sample import Sample
from planforge.frames import Array, Arrays
from planforge.graph import files, walk
from planforge.graph.reference import scratch_reference
from planforge.precision import histogram, sites, taps, work
from planforge.precision.statistics import Statistics


def observe(graph: Path, samples: Iterable[Sample], layout: Layout, for_scales: bool) -> Statistics:
    """Without `for_scales`, only what FP16 needs is gathered."""
    model = files.load(graph)
    heavy = [node for node in model.graph if walk.op(node) in work.HEAVY]
    gatherer = _Gatherer(sites.observed_tensors(model) if for_scales else {})
    names = taps.tap(model)
    totals: Counter[str] = Counter()
    count = 0
    with scratch_reference(model, graph) as reference:
        for sample in samples:
            count += len(sample.rows)
            tensors = sample.feed | reference.run(sample.feed, sample.origin)
            real = _real_positions(sample, layout)
            for name, values in tensors.items():
                if values.dtype.kind == "f":
                    gatherer.add(names.get(name, name), values, real)
            for node in heavy:
                shape_of = functools.partial(_shape, tensors)
                totals[walk.name_of(node)] += int(work.multiply_accumulates(node, shape_of))
    ignored = dict(sorted(gatherer.ignored.items()))
    return Statistics(
        count, gatherer.peaks, ignored, dict(totals), gatherer.histograms, gatherer.extremes
    )


def _shape(tensors: Arrays, value: ir.Value) -> tuple[int, ...]:
    if value.const_value is not None:
        return tuple(value.const_value.shape.numpy())
    return tensors[value.name].shape if value.name in tensors else (1, 1)


def _real_positions(sample: Sample, layout: Layout) -> Array | None:
    """False on padding and on rows that only fill a batch. None if there is neither."""
    if layout.mask:
        real = sample.feed[layout.mask] != 0
    else:
        real = np.ones(next((len(a) for a in sample.feed.values() if a.ndim), 1), bool)
    real[len(sample.rows) :] = False
    return None if real.all() else real


class _Gatherer:
    def __init__(self, observed: dict[str, bool]) -> None:
        self._observed = observed
        self.peaks: dict[str, float] = {}
        self.ignored: Counter[str] = Counter()
        self.histograms: Arrays = {}
        self.extremes: Arrays = {}

    def add(self, name: str, values: Array, real: Array | None) -> None:
        peak = max(values.max(initial=0), -values.min(initial=0))
        if not np.isfinite(peak):
            finite = np.isfinite(values)
            self.ignored[name] += int(values.size - finite.sum())
            values = np.where(finite, values, 0)
            peak = np.abs(values).max()
        self.peaks[name] = max(self.peaks.get(name, 0.0), float(peak))
        if name not in self._observed:
            return
        if real is not None and values.ndim > real.ndim and values.shape[: real.ndim] == real.shape:
            values = values[real]
        elif real is not None and values.ndim == 2 and len(values) == real.size:
            values = values[real.reshape(-1)]
        by_channel = self._observed[name] and values.ndim > 1
        columns = values.reshape(-1, max(values.shape[-1], 1) if by_channel else 1)
        found = np.stack([columns.min(0, initial=0), columns.max(0, initial=0)]).astype(np.float32)
        earlier = self.extremes.get(name, found)
        self.extremes[name] = np.stack(
            [np.minimum(earlier[0], found[0]), np.maximum(earlier[1], found[1])]
        )
        self.histograms[name] = self.histograms.get(name, 0) + histogram.count(values)

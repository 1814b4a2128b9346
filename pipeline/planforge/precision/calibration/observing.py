"""Activation statistics, in one pass over the calibration set, a sample at a time."""

import functools
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx_ir as ir

from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.graph import conv_scales, files, queries
from planforge.graph.edit import Editor
from planforge.io.frames import Array, Arrays
from planforge.precision import operation_counts
from planforge.precision.calibration import exposed_tensors, histogram
from planforge.precision.calibration.peak_outputs import PeakOutputs
from planforge.precision.calibration.statistics import Statistics
from planforge.precision.quantization import blocks, rounding, sites
from planforge.shapes.signature import Shape

_THREADS = min(os.cpu_count() or 1, 16)


def observe(
    graph: Path,
    samples: Iterable[Sample],
    layout: Layout,
    for_scales: bool,
    loaded: ir.Model | None = None,
) -> Statistics:
    """Without `for_scales`, only what FP16 needs is gathered. `loaded` spares reading `graph`."""
    model = loaded.clone() if loaded else files.load(graph)
    heavy = [node for node in model.graph if queries.op(node) in operation_counts.HEAVY]
    found = sites.find(model) if for_scales else []
    observed = _observed_tensors(model) if for_scales else {}
    smoothable = {queries.name_of(site.activation) for site in found if not site.is_conv}
    gatherer, moments = _Gatherer(observed, smoothable), _Moments(found)
    addends = sites.rectified_addends(model)
    names = exposed_tensors.tap(model)
    needed = {*observed, *(queries.name_of(site.activation) for site in found)}
    outputs = PeakOutputs(
        model,
        {output for output, name in names.items() if name not in needed},
        {str(value.name) for node in heavy for value in (*node.inputs, *node.outputs) if value},
    )
    totals: Counter[str] = Counter()
    count = 0
    with (
        files.scratch_reference(model, graph, guide=True) as reference,
        ThreadPoolExecutor(_THREADS) as pool,
    ):
        pending: list[Future[None]] = []  # one sample is counted while the next one runs
        for sample in samples:
            count += len(sample.rows)
            tensors, shapes = outputs.run(reference, sample)
            _finish(pending)
            real = _real_positions(sample, layout)
            floats: dict[str, list[Array]] = {}  # a tensor's statistics stay with one thread
            for name, values in tensors.items():
                if values.dtype.kind == "f":
                    floats.setdefault(names.get(name, name), []).append(values)
            pending = [pool.submit(moments.add, key, tensors, real) for key in moments.sites]
            pending += [pool.submit(gatherer.add_all, real, *each) for each in floats.items()]
            for node in heavy:
                shape_of = functools.partial(_shape, shapes)
                totals[queries.name_of(node)] += int(
                    operation_counts.multiply_accumulates(node, shape_of)
                )
        _finish(pending)
    for own, other in addends:
        gatherer.drop_what_the_sum_loses(own, other)
    ignored = dict(sorted(gatherer.ignored.items()))
    return Statistics(
        count,
        dict(sorted(gatherer.peaks.items())),
        ignored,
        dict(totals),
        dict(sorted(gatherer.histograms.items())),
        dict(sorted(gatherer.extremes.items())),
        moments.result(),
        dict(sorted(gatherer.channel_histograms.items())),
    )


def _observed_tensors(model: ir.Model) -> dict[str, int]:
    observed = blocks.observed_tensors(model) | sites.observed_tensors(model)
    editor = Editor(model.clone())
    if conv_scales.fold(editor):  # a route may do so, and then quantize what follows
        editor.finish()
        observed |= sites.observed_tensors(editor.model)
    return observed


def _finish(tasks: list[Future[None]]) -> None:
    for task in tasks:
        task.result()


def _shape(shapes: Mapping[str, Shape], value: ir.Value) -> tuple[int, ...]:
    if value.const_value is not None:
        return tuple(value.const_value.shape.numpy())
    return shapes.get(queries.name_of(value), (1, 1))


def _real_positions(sample: Sample, layout: Layout) -> Array | None:
    """False on padding and on rows that only fill a batch. None if there is neither."""
    if layout.mask:
        real = sample.feed[layout.mask] != 0
    else:
        real = np.ones(next((len(a) for a in sample.feed.values() if a.ndim), 1), bool)
    real[len(sample.rows) :] = False
    return None if real.all() else real


def _without_padding(values: Array, real: Array | None) -> Array:
    if real is not None and values.ndim > real.ndim and values.shape[: real.ndim] == real.shape:
        return np.asarray(values[real])
    if real is not None and values.ndim == 2 and len(values) == real.size:
        return np.asarray(values[real.reshape(-1)])
    return values


class _Moments:
    def __init__(self, found: Iterable[sites.Site]) -> None:
        self.sites = {key: site for site in found if (key := rounding.moments_key(site))}
        self._sums: Arrays = {}
        self._rows: Counter[str] = Counter()
        self._waiting: dict[str, list[Array]] = {key: [] for key in self.sites}

    def add(self, key: str, tensors: Arrays, real: Array | None) -> None:
        site = self.sites[key]
        values = tensors.get(queries.name_of(site.activation), np.empty(0))
        # A sample at a time, so that the batch size cannot change how the sums are rounded.
        for index, sample in enumerate(values if values.ndim > 1 else ()):
            own = real[index : index + 1] if real is not None and len(real) == len(values) else None
            if own is not None and not own.any():
                continue
            kept = sample if site.is_conv else _without_padding(sample[None], own)
            rows = np.nan_to_num(rounding.inputs(site, kept), posinf=0, neginf=0)
            self._waiting[key].append(rows)
            if sum(map(len, self._waiting[key])) >= rows.shape[1]:
                self._sum_up(key)

    def _sum_up(self, key: str) -> None:
        """With fewer rows than columns, adding a product takes longer than computing it."""
        if self._waiting[key]:
            rows, self._waiting[key] = np.concatenate(self._waiting[key]), []
            if key not in self._sums:
                self._sums[key] = np.zeros((rows.shape[1],) * 2)
            self._sums[key] += rows.T @ rows
            self._rows[key] += len(rows)

    def result(self) -> Arrays:
        for key in self.sites:
            self._sum_up(key)
        return {
            key: (sums / self._rows[key]).astype(np.float32)
            for key, sums in sorted(self._sums.items())
            if self._rows[key] >= rounding.LEAST_ROWS * len(sums) and np.isfinite(sums).all()
        }


class _Gatherer:
    def __init__(self, observed: dict[str, int], smoothable: Collection[str]) -> None:
        self._observed, self._smoothable = observed, smoothable
        self.peaks: dict[str, float] = {}
        self.ignored: Counter[str] = Counter()
        self.histograms: Arrays = {}
        self.extremes: Arrays = {}
        self.channel_histograms: Arrays = {}

    def add_all(self, real: Array | None, name: str, arrays: list[Array]) -> None:
        for values in arrays:
            self._add(name, values, real)

    def _add(self, name: str, values: Array, real: Array | None) -> None:
        peak = max(values.max(initial=0), -values.min(initial=0))
        if not np.isfinite(peak):
            finite = np.isfinite(values)
            self.ignored[name] += int(values.size - finite.sum())
            values = np.where(finite, values, 0)
            peak = np.abs(values).max()
        self.peaks[name] = max(self.peaks.get(name, 0.0), float(peak))
        if name not in self._observed:
            return
        # A tensor inside a subgraph comes flat, with no channels to tell apart.
        values = (
            np.moveaxis(values, self._observed[name], -1)
            if values.ndim > 1
            else values.reshape(-1, 1)
        )
        values = _without_padding(values, real)
        others = tuple(range(values.ndim - 1))
        found = np.stack([values.min(others, initial=0), values.max(others, initial=0)]).astype(
            np.float32
        )
        earlier = self.extremes.get(name, found)
        self.extremes[name] = np.stack(
            [np.minimum(earlier[0], found[0]), np.maximum(earlier[1], found[1])]
        )
        self.histograms[name] = self.histograms.get(name, 0) + histogram.count(values.ravel("K"))
        if name in self._smoothable:
            counts = histogram.count_channels(values)
            self.channel_histograms[name] = self.channel_histograms.get(name, 0) + counts

    def drop_what_the_sum_loses(self, own: str, other: str) -> None:
        """Below minus the other addend's peak, a ReLU makes the sum zero whatever the value."""
        ours, theirs = self.extremes.get(own), self.extremes.get(other)
        if ours is not None and theirs is not None and ours.shape == theirs.shape:
            ours[0] = np.maximum(ours[0], -theirs[1])

"""The calibrate stage: one pass over the calibration set, a sample at a time."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from planforge.data.sample import Sample
from planforge.data.sets import SampleSet
from planforge.frames import Arrays
from planforge.graph import files, walk
from planforge.graph.facts import Export
from planforge.graph.reference import Reference
from planforge.precision import work
from planforge.precision.statistics import Statistics


def calibrate(export: Export, calibration: SampleSet) -> Statistics:
    if export.runnable is None:
        return Statistics(samples=0)
    model = files.load(export.runnable)
    heavy = [node for node in model.graph if walk.op(node) in work.HEAVY]
    peaks: dict[str, float] = {}
    ignored: Counter[str] = Counter()
    totals: dict[str, float] = {}
    for _, tensors in activations(model, calibration.samples):
        for name, values in tensors.items():
            if values.dtype.kind != "f":
                continue
            peak = max(values.max(initial=0), -values.min(initial=0))
            if not np.isfinite(peak):
                finite = np.isfinite(values)
                ignored[name] += int(values.size - finite.sum())
                peak = np.abs(values[finite]).max(initial=0)
            peaks[name] = max(peaks.get(name, 0.0), float(peak))

        def shape_of(value: ir.Value, tensors: Arrays = tensors) -> tuple[int, ...]:
            if value.const_value is not None:
                return tuple(value.const_value.shape.numpy())
            return tensors[value.name].shape if value.name in tensors else (1, 1)

        for node in heavy:
            name = walk.name_of(node)
            totals[name] = totals.get(name, 0) + work.multiply_accumulates(node, shape_of)
    return Statistics(calibration.facts().samples, peaks, dict(ignored), totals)


def activations(model: ir.Model, samples: Iterable[Sample]) -> Iterator[tuple[Sample, Arrays]]:
    """Every FP32 tensor of the main graph, for each sample."""
    graph, declared = model.graph, len(model.graph.outputs)
    inner = [v for node in graph for v in node.outputs if v.dtype == ir.DataType.FLOAT and v.name]
    graph.outputs.extend([value for value in inner if not value.is_graph_output()])
    with tempfile.TemporaryDirectory() as scratch:
        files.save(model, Path(scratch))
        while len(graph.outputs) > declared:
            graph.outputs.pop()
        reference = Reference(Path(scratch))
        for sample in samples:
            yield sample, sample.feed | reference.run(sample.feed, sample.origin)

"""Running a precision in FP32, rounding as the hardware would. It can guide, but never pass."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from planforge.data.batches.layout import Layout
from planforge.data.batches.layout_probing import real_values
from planforge.data.sample import Sample
from planforge.graph import files
from planforge.graph.reference import Reference, ReferenceFailed
from planforge.io.frames import Array
from planforge.losses import rms
from planforge.precision.apply import Rewriter
from planforge.precision.recipe import Recipe

_BROKEN = 100.0  # the error of an output that is not finite, or has another shape


class Simulator:
    def __init__(self, rewriter: Rewriter, prepared: Path) -> None:
        self.rewriter, self.prepared = rewriter, prepared

    def isolated(self) -> "Simulator":
        """Leaves in FP32 what is not quantized, so that an error is the precision's alone."""
        dialect = replace(self.rewriter.dialect, precisions=("fp32",))
        return Simulator(replace(self.rewriter, dialect=dialect), self.prepared)

    @contextlib.contextmanager
    def load(self, recipe: Recipe) -> Iterator[Reference]:
        model = files.load(self.prepared)
        self.rewriter.apply(model, recipe, simulate=True)
        with files.scratch_reference(model, self.prepared, guide=True) as reference:
            yield reference

    def errors(self, recipe: Recipe, samples: Sequence[Sample], layout: Layout) -> Array:
        """The relative error of each sample and output."""
        with self.load(recipe) as simulated:
            return np.array([e for sample in samples for e in _errors(simulated, sample, layout)])


@contextlib.contextmanager
def simulator(rewriter: Rewriter, graph: Path, precision: str) -> Iterator[Simulator]:
    """The weights are written once, to a side file that every simulated graph shares."""
    with tempfile.TemporaryDirectory() as scratch:
        files.save(rewriter.prepare(files.load(graph), precision), Path(scratch), side_file=True)
        yield Simulator(rewriter, Path(scratch))


def _errors(simulated: Reference, sample: Sample, layout: Layout) -> Iterator[float]:
    simulated.open()
    try:
        outputs = simulated.run(sample.feed, sample.origin)
    except ReferenceFailed:  # rounding can produce an index that is out of range
        outputs = {}
    for name, expected in sample.expected.items():
        if name not in outputs or outputs[name].shape != expected.shape:
            yield _BROKEN if not outputs else 1.0
        elif (np.isfinite(outputs[name]) != np.isfinite(expected)).any():
            yield _BROKEN
        else:
            ours, theirs = (real_values(name, a, sample, layout) for a in (outputs[name], expected))
            yield min(
                rms(np.nan_to_num(ours - theirs)) / max(rms(np.nan_to_num(theirs)), 1e-12), _BROKEN
            )

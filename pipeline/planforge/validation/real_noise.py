"""Whether an engine with random ops draws as the FP32 model does.

No gate can compare two random results. The gates judge a twin of the engine, built with equal
noise. This check ties the shipped bytes to that: they may differ from a draw of the FP32 model
about as much as a second draw does, plus the twin's own error.
"""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from planforge import losses
from planforge.accuracy import verdicts
from planforge.accuracy.score import Score
from planforge.accuracy.settings import CheckSettings
from planforge.data.batches.layout import Layout
from planforge.data.batches.layout_probing import real_values
from planforge.data.sample import Sample
from planforge.graph import files, noise
from planforge.graph.metadata import Export
from planforge.graph.reference import Reference
from planforge.io.frames import Array, Arrays
from planforge.runtime.manifest import GateResult

Run = Callable[[Arrays], Arrays]
# Where one number or a rare event decides a call, a right engine can miss the limit over the first.
CALLS, MORE_CALLS = 32, 256
_LIMIT = 2.0
_ROUNDING = 1e-3  # of an output's size


def judge(
    export: Export, batches: Iterable[Sample], layout: Layout, shipped: Run, twin: Run
) -> list[GateResult]:
    """A result for each output. A right engine has about 1, or less where there is no noise."""
    distances = defaultdict[str, list[Array]](list)
    with tempfile.TemporaryDirectory() as scratch:
        model = files.load(export.runnable or export.graph)
        noise.restore(model, export.facts().random_nodes)
        files.save(model, Path(scratch) / "graph")
        fp32 = Reference(Path(scratch) / "graph")
        for calls, batch in enumerate(itertools.cycle(itertools.islice(batches, CALLS)), 1):
            draws = [fp32.run(batch.feed, batch.origin) for _ in range(2)]
            draws += [_copied(run(batch.feed)) for run in (shipped, shipped, twin)]
            for name, expected in batch.expected.items():
                arrays = (*(draw[name] for draw in draws), expected)
                distances[name].append(
                    _distances([real_values(name, a, batch, layout) for a in arrays])
                )
            if calls in (CALLS, MORE_CALLS):
                results = [_verdict(name, np.array(each)) for name, each in distances.items()]
                if calls == MORE_CALLS or all(r.passed or r.value is None for r in results):
                    return results
    return []


def _copied(outputs: Arrays) -> Arrays:
    return {name: array.copy() for name, array in outputs.items()}


def _distances(arrays: list[Array]) -> Array:
    """Where noise decides an output's shape, as a voice's length, its size and level stand in."""
    if len({array.shape for array in arrays}) > 1:
        levels = [[a.size + 1, losses.rms(a) + 1e-12] for a in arrays]
        arrays, size = list(np.log(levels)), 1.0
    else:
        size = losses.rms(arrays[0])
    first, second, shipped, again, twin, expected = arrays
    pairs = (shipped, first), (second, first), (again, shipped), (twin, expected)
    return np.array([*(losses.rms(one - other) for one, other in pairs), size])


def _verdict(output: str, distances: Array) -> GateResult:
    apart, natural, own, error, size = np.sqrt(np.mean(distances**2, axis=0))
    slack = error + _ROUNDING * size + 1e-12
    too_far, too_still = apart / (natural + slack), natural / (own + slack)
    value, note = float(max(too_far, too_still)), ""
    if not np.isfinite(distances).all():
        note = "it holds NaN when the noise is real"
    elif value > _LIMIT:
        note = "its noise is too weak" if too_still > too_far else "it is not distributed as FP32's"
    known = value if np.isfinite(distances).all() else None
    score = Score("real_noise", "relative", output, known, len(distances), note)
    return verdicts.judge(score, CheckSettings(limit=_LIMIT), "acceptance", False)

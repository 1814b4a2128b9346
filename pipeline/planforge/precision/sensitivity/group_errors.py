"""How much each group of nodes hurts the outputs, measured by lowering it alone."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from planforge.data.sample import Sample
from planforge.data.sets.sample_set import SampleSet
from planforge.graph import files, queries
from planforge.losses import rms
from planforge.precision import operation_counts
from planforge.precision.apply import Rewriter
from planforge.precision.recipe import Recipe
from planforge.precision.registry import PRECISIONS
from planforge.precision.sensitivity import ladder
from planforge.precision.sensitivity.ladder import Group, Ladder
from planforge.precision.sensitivity.simulation import simulator

# Multiply-accumulates for each group or recipe. Counting work, not time, keeps results repeatable.
_WORK_PER_TRY = 4e10


def measure(
    rewriter: Rewriter, graph: Path, calibration: SampleSet, precision: str, traits: Sequence[str]
) -> Ladder | None:
    """None if the precision applies to no node of this model."""
    statistics, layout = rewriter.statistics, calibration.facts().layout
    kind = PRECISIONS[precision]
    # What is not quantized is left in FP32 here, so that each figure is one group's alone.
    isolated = replace(rewriter, dialect=replace(rewriter.dialect, precisions=("fp32",)))
    with simulator(isolated, graph, precision) as simulation:
        nodes = rewriter.candidates(files.load(simulation.prepared), precision)
        if not nodes:
            return None
        names, total = [queries.name_of(node) for node in nodes], sum(statistics.work.values()) or 1
        samples = _affordable(calibration, total / max(statistics.samples, 1), _WORK_PER_TRY, 32)
        options = list(kind.recipes(rewriter.dialect, traits))
        if len(options) > 1:
            more = _affordable(calibration, total / statistics.samples, 3 * _WORK_PER_TRY, 128)
            # By the mean: squares would let one or two samples decide.
            options.sort(key=lambda k: simulation.errors(Recipe(precision, k), more, layout).mean())
        best, groups = Recipe(precision, options[0]), []
        starts = [
            i
            for i, node in enumerate(nodes)
            if not kind.is_half or queries.op(node) in operation_counts.HEAVY
        ]
        for members in _chunks(names, starts, kind.groups):
            others = dict.fromkeys(set(names) - set(members), "")
            error = rms(simulation.errors(replace(best, high=others), samples, layout))
            share = sum(statistics.work.get(name, 0) for name in members) / total
            groups.append(Group(members, float(f"{error:.4g}"), share))
    return ladder.build(options[0], groups)


def _affordable(
    calibration: SampleSet, work_per_sample: float, budget: float, most: int
) -> list[Sample]:
    wanted = int(np.clip(budget / max(work_per_sample, 1), 4, most))
    first = next(iter(calibration.samples))
    return list(itertools.islice(calibration.samples, -(-wanted // len(first.rows))))


def _chunks(names: Sequence[str], starts: Sequence[int], most: int) -> Iterator[tuple[str, ...]]:
    """Up to `most` runs of neighbours, each beginning at one of `starts` where there are enough."""
    starts = starts if len(starts) > 1 else range(len(names))
    cuts = sorted({starts[index * len(starts) // most] for index in range(1, most)} | {0})
    for start, end in itertools.pairwise([*cuts, len(names)]):
        yield tuple(names[start:end])

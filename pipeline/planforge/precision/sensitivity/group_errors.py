"""How much each group of nodes hurts the outputs, measured by lowering it alone."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from planforge import progress
from planforge.data.sample import Sample
from planforge.data.sets.sample_set import SampleSet
from planforge.graph import files, queries
from planforge.losses import rms
from planforge.precision import operation_counts
from planforge.precision.calibration.statistics import Statistics
from planforge.precision.quantization import int8_knobs
from planforge.precision.recipe import Recipe
from planforge.precision.registry import PRECISIONS
from planforge.precision.sensitivity import ladder
from planforge.precision.sensitivity.ladder import Group, Ladder
from planforge.precision.sensitivity.simulation import Simulator

# Multiply-accumulates for each group or recipe. Counting work, not time, keeps results repeatable.
_WORK_PER_TRY = 4e10


def best_knobs(
    simulation: Simulator,
    calibration: SampleSet,
    precision: str,
    traits: Sequence[str],
    before_each: Callable[[], None] = lambda: None,
    after_failure: bool = False,
) -> dict[str, str]:
    """The values of the precision's own knobs that leave the least error.

    A slower recipe must be far better, unless the usual one has been built and has failed.
    """
    rewriter = simulation.rewriter
    given = rewriter.block_guess(files.load(simulation.prepared), precision)
    options = list(PRECISIONS[precision].recipes(rewriter.dialect, traits, given))
    if len(options) == 1:
        return options[0]
    # Compensated rounding helps them all alike, and is slow.
    statistics = replace(rewriter.statistics, moments={})
    alone = Simulator(replace(rewriter, statistics=statistics), simulation.prepared)
    samples, errors = _affordable(calibration, statistics, 3 * _WORK_PER_TRY, 128), []
    for knobs in progress.track(options, f"choosing {precision} scales", len(options)):
        before_each()
        found = alone.isolated().errors(
            Recipe(precision, knobs), samples, calibration.facts().layout
        )
        error = found.mean()  # squares would let one or two samples decide
        errors.append(error if after_failure else error * int8_knobs.toll(knobs))
    return options[int(np.argmin(errors))]


def measure(
    simulation: Simulator,
    calibration: SampleSet,
    precision: str,
    knobs: dict[str, str],
    before_each: Callable[[], None] = lambda: None,
    corner: Sample | None = None,
) -> Ladder:
    alone, kind, layout = simulation.isolated(), PRECISIONS[precision], calibration.facts().layout
    model, work = files.load(alone.prepared), alone.rewriter.statistics.work
    units = alone.rewriter.units(model, Recipe(precision, knobs))
    block_of = {node: index for index, unit in enumerate(units) for node in unit.nodes}
    nodes = alone.rewriter.candidates(model, precision)
    if knobs.get("blocks") == "none":
        nodes = [node for node in nodes if node not in block_of]
    nodes.sort(key=lambda node: block_of.get(node, -1))
    names, total = [queries.name_of(node) for node in nodes], sum(work.values()) or 1
    samples = _affordable(calibration, alone.rewriter.statistics, _WORK_PER_TRY, 32)
    tried = [*samples, corner] if corner else samples
    starts = [
        i
        for i, node in enumerate(nodes)
        if not kind.is_half or queries.op(node) in operation_counts.HEAVY
        if not (i and node in block_of and block_of[node] == block_of.get(nodes[i - 1]))
    ]
    starts = starts if len(starts) > 1 or units else list(range(len(names)))
    chunks, groups = list(_chunks(names, starts, kind.groups)) if names else [], []
    for members in progress.track(chunks, f"measuring sensitivity to {precision}", len(chunks)):
        before_each()
        others = dict.fromkeys(set(names) - set(members), "")
        errors = alone.errors(Recipe(precision, knobs, others), tried, layout)
        of_samples, at_corner = np.split(errors, [sum(len(s.expected) for s in samples)])
        share = sum(work.get(name, 0) for name in members) / total
        groups.append(
            Group(members, _short(rms(of_samples)), share, _short(at_corner.max(initial=0)))
        )
    return ladder.build(knobs, groups)


def _short(error: float) -> float:
    return float(f"{error:.4g}")


def _affordable(
    calibration: SampleSet, statistics: Statistics, budget: float, most: int
) -> list[Sample]:
    work_per_sample = sum(statistics.work.values()) / max(statistics.samples, 1)
    wanted = int(np.clip(budget / max(work_per_sample, 1), 4, most))
    first = next(iter(calibration.samples))
    return list(itertools.islice(calibration.samples, -(-wanted // len(first.rows))))


def _chunks(names: Sequence[str], starts: Sequence[int], most: int) -> Iterator[tuple[str, ...]]:
    """Up to `most` runs of neighbours, each beginning at one of `starts`."""
    cuts = sorted({starts[index * len(starts) // most] for index in range(1, most)} | {0})
    for start, end in itertools.pairwise([*cuts, len(names)]):
        yield tuple(names[start:end])

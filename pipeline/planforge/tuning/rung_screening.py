"""Finding, by simulation, the rung of each ladder that is worth a build."""

import bisect
import contextlib
import functools
from collections.abc import Iterable, Mapping

from planforge import progress
from planforge.accuracy import corner_scores
from planforge.accuracy.gate import Gate
from planforge.data.sample import Sample
from planforge.graph.reference import ReferenceFailed
from planforge.precision.sensitivity.simulation import Simulator
from planforge.variants.writer import VariantWriter

_SAMPLES = 256


def first_passing_rung(
    simulation: Simulator,
    writer: VariantWriter,
    precision: str,
    gate: Gate,
    batches: Iterable[Sample],
    corners: Mapping[str, Sample],
    lowest: int = 0,
    beyond_doubt: bool = False,
) -> int | None:
    """None if even the safest rung that is known fails. `beyond_doubt` counts narrow misses."""
    ladder = writer.ladders[precision]

    def some() -> Iterable[Sample]:
        rows = 0
        for batch in batches:
            yield batch
            rows += len(batch.rows)
            if rows >= _SAMPLES:
                return

    def passes(rung: int) -> bool:
        knobs = {"precision": precision, f"{precision}_rung": str(rung), **ladder.knobs}
        title = f"simulating {precision} on rung {rung}"
        counted = progress.track(some(), title, _SAMPLES, lambda batch: len(batch.rows))
        with simulation.load(writer.recipe(knobs)) as simulated, contextlib.closing(counted):
            run = functools.partial(simulated.run, what="a batch")
            try:
                scores = gate.measure(counted, run)
                at_corners = corner_scores.measure(gate, scores, corners, run)
            except ReferenceFailed:
                return False
        misses = corner_scores.misses(gate, scores, at_corners)
        if any(beyond_doubt or corner_scores.is_clear(miss) for miss in misses):
            return False
        return all(result.passed for result in gate.judge(scores, "simulation", precision))

    # Most models pass on the first rung, so it is tried before the search by halves.
    if lowest == 0 and passes(0):
        return 0
    rung = bisect.bisect_left(range(len(ladder.rungs)), True, max(lowest, 1), key=passes)
    return rung if rung < len(ladder.rungs) else None

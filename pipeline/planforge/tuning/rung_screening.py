"""Finding, by simulation, the rung of each ladder that is worth a build."""

import bisect
from collections.abc import Iterable

from planforge.accuracy.gate import Gate
from planforge.data.sample import Sample
from planforge.graph.reference import ReferenceFailed
from planforge.precision.sensitivity.simulation import simulator
from planforge.variants.writer import VariantWriter

_SAMPLES = 256


def first_passing_rung(
    writer: VariantWriter, precision: str, gate: Gate, batches: Iterable[Sample]
) -> int | None:
    """None if even the safest rung fails."""
    ladder = writer.ladders[precision]
    if not ladder.groups:
        return 0

    def some() -> Iterable[Sample]:
        rows = 0
        for batch in batches:
            yield batch
            rows += len(batch.rows)
            if rows >= _SAMPLES:
                return

    with simulator(writer.rewriter, writer.export.graph, precision) as simulation:

        def passes(rung: int) -> bool:
            knobs = {"precision": precision, f"{precision}_rung": str(rung), **ladder.knobs}
            with simulation.load(writer.recipe(knobs)) as simulated:
                try:
                    scores = gate.measure(some(), lambda feed: simulated.run(feed, "a batch"))
                except ReferenceFailed:
                    return False
            return all(result.passed for result in gate.judge(scores, "simulation", precision))

        # Most models pass on the first rung, so it is tried before the search by halves.
        rung = 0 if passes(0) else bisect.bisect_left(range(len(ladder.rungs)), True, 1, key=passes)
    return rung if rung < len(ladder.rungs) else None

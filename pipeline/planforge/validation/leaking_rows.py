"""The row-leak check, on the batch that can show most."""

import functools

from planforge.accuracy import row_leaks
from planforge.backends.protocol import EngineSpec
from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.graph.reference import Reference, ReferenceFailed
from planforge.runtime.manifest import GateResult
from planforge.tuning.trials.runner import ENGINE_FAULTS
from planforge.workers.client import LoadedEngine


def judge_rows(
    derived: dict[str, Sample],
    layout: Layout,
    engine: LoadedEngine,
    reference: Reference,
    spec: EngineSpec,
) -> list[GateResult]:
    """On the corner with the most rows, unless the model's own rows affect each other."""
    name = max(derived, key=lambda name: len(derived[name].rows), default=None)
    if name is None or len(derived[name].rows) < 2:
        return []

    def model_mixes_rows() -> bool:
        """Asked only after a failure, as the reference is slow."""
        run = functools.partial(reference.run, what=name)
        try:
            own = row_leaks.judge(derived[name], layout, run, name) if reference.exists else []
        except ReferenceFailed:
            return True
        return any(result.value is None or result.value > row_leaks.LIMIT / 30 for result in own)

    shares_ranges = spec.knobs.get("activations") == "dynamic"
    mask = spec.packs.mask if spec.packs else None
    try:
        results = row_leaks.judge(derived[name], layout, engine.run, name, shares_ranges, mask)
    except ENGINE_FAULTS:
        if not model_mixes_rows():
            raise
        return []
    return results if all(r.passed for r in results) or not model_mixes_rows() else []

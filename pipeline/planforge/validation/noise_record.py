"""What a release's provenance says of a model with random ops."""

from planforge.graph.metadata import Export
from planforge.tuning.trials.results import Finalist

_COMPARED = (
    "The gates compared FP32 with a twin of this engine, built from the same route, with equal "
    "noise on both sides. The shipped engine draws real noise, and passed `real_noise`."
)


def noise_record(export: Export, finalist: Finalist) -> dict[str, object]:
    if finalist.equal_noise is None:
        return {}
    facts = export.facts()
    record = {
        "random_ops": {node.name: node.op_type for node in facts.random_nodes},
        "noisy_outputs": facts.noisy_outputs,
        "gated_engine": finalist.equal_noise.sha256,
        "compared": _COMPARED,
    }
    return {"noise": record}

"""Whether there are enough samples to trust a low precision."""

from planforge.accuracy.settings import GateSettings
from planforge.data.sets.sample_set import SetFacts
from planforge.precision.registry import PRECISIONS

_ADVISED_SAMPLES = 30


def too_few_samples(precision: str, gate: GateSettings, facts: SetFacts) -> str:
    """Why an engine in `precision` may not ship, or "" if it may. Any set's facts will do."""
    if not _falls_short(precision, gate.min_samples or 0, facts):
        return ""
    return (
        f"{precision} needs {gate.min_samples} distinct acceptance samples (gate.min_samples), "
        f"and there are {facts.distinct_acceptance}"
    )


def warning(precision: str, gate: GateSettings, facts: SetFacts) -> str:
    """For a project that does not set `gate.min_samples`."""
    if gate.min_samples is not None or not _falls_short(precision, _ADVISED_SAMPLES, facts):
        return ""
    return (
        f"warning: {facts.distinct_acceptance} distinct acceptance sample(s) say little about "
        f"{precision}. Add samples; `gate.min_samples: {_ADVISED_SAMPLES}` refuses such an engine"
    )


def _falls_short(precision: str, needed: int, facts: SetFacts) -> bool:
    is_low = PRECISIONS[precision].digits < PRECISIONS["fp16"].digits
    return is_low and facts.distinct_acceptance < needed

"""A score against its limits."""

from collections.abc import Iterable, Sequence

from planforge.accuracy.score import Score
from planforge.accuracy.settings import LOSSES, CheckSettings
from planforge.runtime.manifest import GateResult

# The classification gate's other two parts. With these, good INT8 models pass in 98% of random
# splits of a few hundred samples, where a bare 99% of FP32's accuracy is a coin toss.
_FIXED_FLOORS = {"agreement": 0.94, "confident_agreement": 0.995}
_WORST_EMBEDDING = 10  # the worst sample may lose this many times what the mean may


def judge(score: Score, check: CheckSettings | None, on: str, strict: bool) -> GateResult:
    limit, verdict = None, "failed"
    if score.value is not None and check is not None:
        if score.metric in LOSSES:
            limit = check.limit
            verdict = "passed" if limit is not None and score.value <= limit else "failed"
        else:
            limit, verdict = _judge_task(score, score.value, check)
    # A set that is big enough to prove the accuracy cannot be expected to prove these as well.
    exempt = score.metric == "confident_agreement" or score.interval is None
    unproven = strict and verdict == "not refuted" and not exempt
    note = "gate.strict demands `proven`, which takes more samples" if unproven else score.note
    return GateResult(
        score.check,
        score.metric,
        score.output,
        on,
        score.value,
        limit,
        verdict != "failed" and not unproven,
        score.samples,
        note,
        verdict,
        score.interval,
        score.reference,
    )


def _judge_task(score: Score, value: float, check: CheckSettings) -> tuple[float, str]:
    low, high = score.interval or (-float("inf"), value)
    floors, relative = [] if check.floor is None else [check.floor], []
    if check.limit is not None and score.reference is None:
        floors.append(check.limit)
    elif check.limit is not None and score.reference is not None:
        relative.append(score.reference - (1 - check.limit) * abs(score.reference))
    if score.metric == "worst_embedding":
        floors = [1 - _WORST_EMBEDDING * (1 - floor) for floor in floors]
    elif score.metric in _FIXED_FLOORS:
        floors = [_FIXED_FLOORS[score.metric]]
    limit = max(floors + relative)
    # A floor is held to the measured value. A share of FP32's score fails only when refuted.
    if any(value < floor for floor in floors) or any(high < bound for bound in relative):
        return limit, "failed"
    return limit, "proven" if low >= limit else "not refuted"


def closest_miss(attempts: Iterable[Sequence[GateResult]]) -> int | None:
    """Which attempt's worst failure was mildest. None if no attempt was measured."""
    distances = [max((r.miss for r in results), default=None) for results in attempts]
    measured = [(distance, i) for i, distance in enumerate(distances) if distance is not None]
    return min(measured)[1] if measured else None

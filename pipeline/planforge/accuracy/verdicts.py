"""A score against its limits."""

from collections.abc import Iterable, Sequence

from planforge.accuracy.score import NO_LABELS, Score
from planforge.accuracy.settings import LOSSES, CheckSettings
from planforge.accuracy.tasks.registry import TASKS
from planforge.runtime.manifest import GateResult

UNPROVEN = "gate.strict demands `proven`, which takes more distinct samples"
# The classification gate's other two parts.
_FIXED_FLOORS = {"agreement": 0.94, "confident_agreement": 0.995}
_WORST_EMBEDDING = 10  # the worst sample may lose this many times what the mean may
_WORST_PSNR_DB = 10  # and have ten times the squared error
_SAMPLES_FOR_DOUBT = 100  # a smaller set could excuse any loss as chance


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
    note = UNPROVEN if unproven else score.note
    return GateResult(
        score.check,
        score.metric,
        score.output,
        on,
        score.value,
        limit,
        verdict != "failed" and not unproven,
        score.samples,
        "FP32 itself scores 0, so nothing can be proven" if score.reference == 0 else note,
        verdict,
        score.interval,
        score.reference,
    )


def _judge_task(score: Score, value: float, check: CheckSettings) -> tuple[float, str]:
    low, high = score.interval or (-float("inf"), value)
    is_default = check.limit is None and check.floor is None
    task = TASKS[str(check.metric)]
    usual = task.limit if score.reference is None else task.labelled_limit or task.limit
    share, floor = (usual, task.floor) if is_default else (check.limit, check.floor)
    reference = 1.0 if score.reference is None else score.reference
    kept = None if share is None else reference - (1 - share) * abs(reference)
    limit = max(bound for bound in (kept, floor) if bound is not None)
    if score.metric == "worst_embedding":
        limit = 1 - _WORST_EMBEDDING * (1 - limit)
    elif score.metric == "worst_psnr":
        limit -= _WORST_PSNR_DB
    elif score.metric in _FIXED_FLOORS and (is_default or score.note != NO_LABELS):
        limit = _FIXED_FLOORS[score.metric]
    # On a few hundred samples a bare 99% of FP32's labelled score is a coin toss for a good INT8
    # engine. So the default limit, unlike a written one, lets chance explain as much loss again.
    may_be_chance = (
        is_default
        and score.reference is not None
        and score.samples >= _SAMPLES_FOR_DOUBT
        and high >= limit
        and reference - value < 2 * (reference - limit) - 1e-9
    )
    if value < limit - 1e-12 and not may_be_chance:
        return limit, "failed"
    return limit, "proven" if low >= limit and reference != 0 else "not refuted"


def closest_miss(attempts: Iterable[Sequence[GateResult]]) -> int | None:
    """Which attempt's worst failure was mildest. None if no attempt was measured."""
    distances = [max((r.miss for r in results), default=None) for results in attempts]
    measured = [(distance, i) for i, distance in enumerate(distances) if distance is not None]
    return min(measured)[1] if measured else None


def failures(results: Iterable[GateResult]) -> str:
    """Without a median that only repeats the worst sample, as that of a one-row corner does."""
    failed = [result for result in results if not result.passed]
    worst = {(r.output, r.on, r.value) for r in failed if r.check == "drift"}
    return "; ".join(
        str(r)
        for r in failed
        if r.check != "median_drift" or (r.output, r.on, r.value) not in worst
    )

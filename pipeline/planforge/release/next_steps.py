"""What a user could try for a faster or better proven release, from what this search saw."""

import math
from collections.abc import Iterator, Sequence

from planforge.accuracy.gate import MEDIAN_DRIFT_LIMIT
from planforge.accuracy.settings import LOSSES
from planforge.accuracy.verdicts import UNPROVEN
from planforge.backends.protocol import Layer
from planforge.backends.registry import declared
from planforge.release import attention_fusion, wording
from planforge.release.serving_steps import serving_steps
from planforge.routes.route import Route
from planforge.runtime.manifest import GateResult
from planforge.tuning.trials.results import Shortlist, Trial, Verdict

_WORTH_A_WORD = 1.15  # as a speed-up
_NARROW = 3.0  # times the loss that the limit allows
_SAMPLES = ("selection", "acceptance", "repeat")  # any other place is a corner, or a serving point


def next_steps(
    shortlist: Shortlist, verdict: Verdict, trials: Sequence[Trial], layers: Sequence[Layer]
) -> Iterator[str]:
    if verdict.winner.crowded:
        yield (
            "Another process was using the GPU, so this engine may be slower than it could be. "
            "Once the GPU is free, run `dvc repro --force --downstream tune`."
        )
    if key := shortlist.spent_budget:
        # What the next trial needs is a guess from the earlier ones, which may be far faster.
        needs = shortlist.seconds_for_more
        hint = f": try {10 * math.ceil(2 * needs / 10)}" if needs else ""
        yield f"The budget ended the search after trial {len(trials)}. Raise {key} to go on{hint}."
    if drafts := sum(trial.draft for trial in trials):
        yield (
            f"Routes that were built only as drafts: {drafts}. A draft is built beside others and "
            "may come out slow, so these are not ruled out. More time builds each one alone."
        )
    yield from _failed_validation(shortlist, verdict)
    yield from _near_misses(shortlist, verdict, trials)
    compiles = declared(shortlist.platform.name).dialect.compiles
    yield from serving_steps(shortlist, verdict.winner, compiles)
    yield from (f"{note}." for note in shortlist.notes)
    yield from unproven_gates(verdict.gates)
    if (fusion := attention_fusion.read(layers)).unfused:
        yield (
            f"{fusion.summary} Try `space=thorough`, a profile with fixed sizes, or exporting the "
            "model with its eager attention."
        )


def unproven_gates(gates: Sequence[GateResult]) -> Iterator[str]:
    """Each score that passed only as chance could explain it. Without any, the first unproven."""
    unproven = [gate for gate in gates if gate.verdict == "not refuted" and gate.interval]
    under = [gate for gate in unproven if (gate.value or 0) < (gate.limit or 0) - 1e-12]
    for gate in under:
        yield (
            f"The {wording.gate_name(gate)} is {gate.value:.4g}, under the default limit of "
            f"{gate.limit:.4g}. It passed, as on {gate.samples} samples that may be chance. To "
            "forbid that, write a `limit` for this check. To find out, add samples to your data."
        )
    for gate in () if under else unproven[:1]:
        yield (
            f"{gate.samples} samples are too few to prove the gate on {wording.gate_name(gate)}. "
            "Add samples to your data."
        )


def _failed_validation(shortlist: Shortlist, verdict: Verdict) -> Iterator[str]:
    first = shortlist.finalists[0]  # they are validated in order
    gain = verdict.winner.latency_ms / first.latency_ms
    if not verdict.rejected or gain < _WORTH_A_WORD:
        return
    said = f"`{Route(first.changes)!r}` was {gain:.1f}x as fast as this release, but failed"
    gate = _worst_failure(verdict.first_gates)
    if gate is None or _excess(gate) == math.inf:
        why, fix = verdict.rejected[0].reason.splitlines()[0].rstrip("."), ""
    else:
        why, fix = _miss(gate), _fix(gate) or "That is no narrow miss, so keep the gate as it is."
    yield " ".join(filter(None, (f"{said} validation: {why}.", verdict.corner_advice or fix)))


def _near_misses(shortlist: Shortlist, verdict: Verdict, trials: Sequence[Trial]) -> Iterator[str]:
    """One route that missed on the samples, and one that missed only at a corner."""
    own = next((t.latency_ms for t in trials if t.route == verdict.winner.route), None) or 0
    misses = [
        (worst, trial)
        for trial in trials
        if trial.status == "inaccurate" and own >= _WORTH_A_WORD * (trial.latency_ms or own)
        if (worst := _worst_failure(trial.gates)) and _excess(worst) < math.inf
    ]

    def told(gate: GateResult, trial: Trial) -> str:
        return (
            f"`{Route(trial.changes or {})!r}` was {own / (trial.latency_ms or own):.1f}x as fast "
            f"as this release, but {_miss(gate, 'the corner ')}."
        )

    misses.sort(key=lambda miss: (max(_excess(miss[0]), _NARROW), miss[1].latency_ms))
    for gate, trial in [miss for miss in misses if miss[0].on == "selection"][:1]:
        if fix := _fix(gate):
            yield f"{told(gate, trial)} {fix}"
    for gate, trial in [miss for miss in misses if miss[0].on != "selection"][:1]:
        yield (
            f"{told(gate, trial)} That corner is {shortlist.corner_shapes[gate.on]}. If you never "
            "send such inputs, narrow the ranges in conf/profile/."
        )


def _miss(gate: GateResult, kind: str = "") -> str:
    where = "" if gate.on in _SAMPLES else f" at {kind}{gate.on}"
    return (
        f"the {wording.gate_name(gate)} on {gate.output!r}{where} was {gate.value:.3g}, and the "
        f"limit is {gate.limit:.3g}"
    )


def _fix(gate: GateResult) -> str:
    """Empty where the engine is simply wrong."""
    if gate.check in ("row_leak", "overlap"):
        return ""
    if _excess(gate) > _NARROW:
        a_task_could = gate.check == "relative" and (gate.value or 0) < MEDIAN_DRIFT_LIMIT
        return "A gate on the model's task may accept what this one does not." * a_task_could
    if gate.note == UNPROVEN:
        return f"{UNPROVEN}."
    if gate.check in ("drift", "median_drift"):
        return "If that is acceptable, write a `relative` check, which replaces the drifts."
    if gate.metric in LOSSES:
        return "If that is acceptable, raise the limit, or gate on the model's task instead."
    return "If that is acceptable, lower the limit."


def _worst_failure(gates: Sequence[GateResult]) -> GateResult | None:
    failed = (gate for gate in gates if not gate.passed)
    return max(failed, key=lambda gate: (gate.on in _SAMPLES, _excess(gate)), default=None)


def _excess(gate: GateResult) -> float:
    """The loss over the loss that is allowed."""
    if gate.value is None or not gate.limit:
        return math.inf
    if gate.metric in LOSSES:
        return gate.value / gate.limit
    perfect = gate.reference or 1.0
    return (perfect - gate.value) / max(perfect - gate.limit, 1e-12)

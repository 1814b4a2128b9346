"""A measurement, held against today's limits."""

from planforge.accuracy import corner_scores
from planforge.accuracy.gate import Gate
from planforge.accuracy.verdicts import failures
from planforge.precision.registry import lowest_precision
from planforge.tuning.settings import LimitSettings
from planforge.tuning.trials.measurement import Measurement
from planforge.tuning.trials.results import TRIAL_LOG_VERSION, Trial, TrialStatus


def judge(
    measured: Measurement, index: int, knobs: dict[str, str], gate: Gate, limits: LimitSettings
) -> Trial:
    precision = lowest_precision(measured.variant.precision_share if measured.variant else ())
    gates = tuple(gate.judge(measured.scores, "selection", precision))
    at_corners = corner_scores.misses(gate, measured.scores, measured.corner_scores)
    gates += tuple(filter(corner_scores.is_clear, at_corners))
    misses = failures(gates)
    oversize = [
        f"it takes {size / 2**20:.4g} MB, and tune.limits.{key} is {limit:g}"
        for key, size, limit in (
            ("engine_mb", measured.engine_bytes, limits.engine_mb),
            ("device_memory_mb", measured.device_bytes, limits.device_memory_mb),
        )
        if limit is not None and size > limit * 2**20
    ]
    status: TrialStatus = "slow" if measured.dropped else "inaccurate" if misses else "passed"
    return Trial(
        TRIAL_LOG_VERSION,
        index,
        knobs,
        measured.failure or ("refused" if oversize else status),
        measured.latency_ms,
        round(measured.seconds, 3),
        round(measured.build_seconds, 3),
        measured.engine,
        gates,
        measured.message or "; ".join(oversize) or misses,
        crowded=measured.crowded,
        serving=measured.serving,
        draft=measured.draft,
    )

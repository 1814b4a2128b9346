"""What one try of one route measured."""

from dataclasses import dataclass, field
from typing import Literal

from planforge.accuracy.corner_scores import CornerScores
from planforge.accuracy.score import Score
from planforge.runtime.manifest import Serving
from planforge.variants.variant import Variant

Failure = Literal["refused", "crashed", "timed_out"]


@dataclass(frozen=True)
class Measurement:
    """It holds no verdict: whether the scores pass depends on limits, which may change."""

    route: dict[str, str]
    seconds: float
    build_seconds: float = 0.0
    failure: Failure | None = None
    message: str = ""
    engine: str | None = None  # the hash of its files
    engine_bytes: int = 0
    device_bytes: int = 0
    latency_ms: float | None = None
    noise: float = 0.0  # the relative spread between repeats of the timing
    dropped: bool = False  # clearly slow after a few timings, so its accuracy was not measured
    scores: tuple[Score, ...] = ()
    variant: Variant | None = None
    deadline_seconds: float | None = None  # that it ran into
    crowded: bool = False  # another process was using the GPU, so it may be far too slow
    pace: float = 1.0  # how slow the machine was, against the run that began the journal
    serving: Serving | None = None  # `latency_ms` is then that of the workload at this rate
    draft: bool = False  # built beside others, so it may be too slow as well
    corner_scores: CornerScores = field(default_factory=dict)
    load_seconds: float = 0.0  # until it could be timed

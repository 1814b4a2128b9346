"""How often serving finalists are timed side by side, and how long that takes."""

import math
from collections.abc import Collection

from planforge.runtime.manifest import Serving
from planforge.search.comparison import ROUNDS
from planforge.tuning.retiming import FEW_ROUNDS, round_seconds
from planforge.tuning.serving.goal import CALLS_A_STREAM, MOST_FEEDS
from planforge.tuning.trials.settings import TimingSettings


def count(finalists: Collection[Serving], timing: TimingSettings) -> int:
    """Slow engines get fewer, unless a limit on the p99 needs their calls."""
    is_slow = any(seconds(one, timing) > timing.seconds for one in finalists)
    return FEW_ROUNDS if is_slow and not any(one.p99_limit_ms for one in finalists) else ROUNDS


def seconds(point: Serving, timing: TimingSettings) -> float:
    """Of one round. It makes whole passes over the feeds, which slow calls stretch."""
    (warm_up, timed), feeds = round_seconds(timing), min(timing.batches, MOST_FEEDS)
    call = point.batch / point.samples_per_second
    passes = math.ceil(max(CALLS_A_STREAM * point.streams, timed / call) / feeds)
    return max(warm_up, call * point.streams) + call * (passes * feeds + point.streams)

"""`tune.budget.seconds`, counted from the start of the stage."""

import math
import statistics
import time
from dataclasses import dataclass, field

from planforge.search.comparison import ROUNDS
from planforge.tuning.retiming import RoundPlan
from planforge.tuning.serving import rounds
from planforge.tuning.trials.results import Trial
from planforge.tuning.trials.settings import TimingSettings
from planforge.tuning.trials.workloads import Workload

_MOST_FINALISTS = 5


class OutOfTime(Exception):
    pass


@dataclass
class Clock:
    """Until some route could ship there is no limit, since a release is what was asked for."""

    seconds: float | None
    timing: TimingSettings
    start: float = field(default_factory=time.monotonic)
    is_binding: bool = False
    wanted: float | None = None  # the budget that the first refused step would have needed
    _builds: list[float] = field(default_factory=list)
    _runs: list[float] = field(default_factory=list)
    _loads: list[float] = field(default_factory=list)
    _retimings: list[float] = field(default_factory=list)  # of the fastest few and the slowest

    def count(self, trial: Trial, reused: bool, workload: Workload, loading: float = 0) -> None:
        """Reused trials count too, so a resumed search stops where an undisturbed one would."""
        self.start -= trial.seconds * reused
        if trial.build_seconds and not trial.draft:
            self._builds.append(trial.build_seconds)
        if trial.latency_ms:
            self._runs.append(trial.seconds - trial.build_seconds)
            self._loads.append(loading)
        if trial.latency_ms and trial.status != "inaccurate":
            if point := trial.serving:
                own = rounds.count([point], self.timing) * rounds.seconds(point, self.timing)
            else:
                own = RoundPlan(workload, self.timing, trial.latency_ms).duration(trial.latency_ms)
            self._retimings = sorted([*self._retimings, own])
            del self._retimings[_MOST_FINALISTS - 1 : -1]

    def expected(self, builds: bool) -> float:
        """For the next trial. 0 before the first."""
        return max(self._runs[-3:], default=0) + builds * max(self._builds[-3:], default=0)

    @property
    def longest(self) -> float:
        return max(self._builds, default=0) + self.expected(builds=False)

    @property
    def left(self) -> float:
        """Less what it will take to time the finalists again and write them out."""
        if self.seconds is None or not self.is_binding:
            return math.inf
        with_the_next = [*self._retimings, *self._retimings[-1:]][:_MOST_FINALISTS]
        return self.until_the_end - sum(map(self._closing, with_the_next))

    @property
    def until_the_end(self) -> float:
        return math.inf if self.seconds is None else self.start + self.seconds - time.monotonic()

    def _closing(self, retiming: float) -> float:
        """For one finalist, which is loaded once to be timed and once to be profiled."""
        least = ROUNDS * (self.timing.seconds + self.timing.warmup_seconds) / 8
        loads = 2 * statistics.median(self._loads[-9:] or [0])
        return max(least, retiming) + max(self.expected(False) / 2, loads)

    @property
    def further_finalists(self) -> float:
        """How many there is time for, beyond the few that `left` allows for."""
        return max(self.left, 0) / max(self._closing(min(self._retimings, default=0)), 1e-3)

    def check(self, needed: float = 0) -> None:
        if (short := needed - self.left) >= 0:
            self.wanted = self.wanted or (self.seconds or 0) + short
            raise OutOfTime

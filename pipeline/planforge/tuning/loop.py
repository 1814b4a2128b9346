"""Driving a search within a budget."""

import contextlib
import math
import statistics
from dataclasses import dataclass, field
from typing import Protocol

from planforge import digests
from planforge.graph.facts import lowest_precision
from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search import selection
from planforge.search.strategy import Outcome, Search
from planforge.trials.journal import Journal
from planforge.trials.results import TRIAL_LOG_VERSION, Trial, TrialStatus
from planforge.trials.runner import Runner
from planforge.trials.trial import Measurement
from planforge.tuning.settings import TuneSettings

DEFAULT = Route()
_RECENT = 2  # a search often returns to a route that it has just built, with another runtime knob
_CLEARLY_SLOWER = 1.5


class Progress(Protocol):
    def note(self, text: str) -> None: ...

    def started(self, index: int, route: Route) -> None: ...

    def finished(self, trial: Trial, route: Route, reused: bool) -> None: ...


@dataclass
class Loop:
    space: Space
    runner: Runner
    journal: Journal
    settings: TuneSettings
    progress: Progress
    compiles: bool  # whether builder knobs end up in the engine's bytes
    trials: dict[Route, Trial] = field(default_factory=dict)
    _outcomes: dict[Route, Outcome] = field(default_factory=dict)
    _candidates: dict[Route, Outcome] = field(default_factory=dict)  # those that could ship
    _noises: list[float] = field(default_factory=list)
    _seconds: float = 0.0
    _fastest_ms: float = math.inf

    def run(self, search: Search) -> None:
        for route in dict.fromkeys((DEFAULT, self.space.baseline)):
            self.attempt(route, in_full=True)
        with contextlib.suppress(StopIteration):
            batch = next(search)
            while self._attempt_all(batch):
                batch = search.send([self._outcomes[route] for route in batch])
        safest = self._safest()
        if safest not in self.trials and not (self._candidates and self._spent()):
            self.attempt(safest, in_full=True)

    def _attempt_all(self, batch: list[Route]) -> bool:
        for route in batch:
            if route not in self.trials:
                if self._spent():
                    return False
                self.attempt(route)
        return True

    def _safest(self) -> Route:
        """The baseline, on the top rung if a named precision puts it on a ladder."""
        baseline = self.space.baseline
        tops = {axis.name: axis.values[-1] for axis in self.space.active(baseline) if axis.ladder}
        return self.space.step(baseline, tops)

    def _spent(self) -> bool:
        """Counts reused trials too, so a resumed search stops where an undisturbed one would."""
        budget = self.settings.budget
        over_trials = budget.trials is not None and len(self.trials) >= budget.trials
        return over_trials or (budget.seconds is not None and self._seconds >= budget.seconds)

    def attempt(self, route: Route, in_full: bool = False, again: bool = False) -> None:
        index = self.trials[route].index if again else len(self.trials)
        too_slow_ms = math.inf if in_full else _CLEARLY_SLOWER * self._fastest_ms
        measured = None if again else self.journal.get(route)
        # A failure may have been the machine's, and without these routes there may be no release.
        if measured and measured.failure and in_full:
            measured = None
        if measured and measured.dropped and (measured.latency_ms or 0) <= too_slow_ms:
            measured = None
        reused = measured is not None
        if measured is None:
            self.progress.started(index, route)
            measured = self.runner.measure(route, too_slow_ms)
            self.journal.add(measured)
        trial = self.trials[route] = self._judge(index, route, measured)
        self._learn(route, trial, measured)
        self.progress.finished(trial, route, reused)
        if not reused:
            wanted = {DEFAULT, *self.finalists(), *list(self.trials)[-_RECENT:]}
            self.runner.engines.keep_only(wanted, wanted)

    def _judge(self, index: int, route: Route, measured: Measurement) -> Trial:
        precision = lowest_precision(measured.variant.precision_share if measured.variant else ())
        gates = tuple(self.runner.gate.judge(measured.scores, "selection", precision))
        misses, limits = (
            [str(result) for result in gates if not result.passed],
            self.settings.limits,
        )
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
            self.space.values(route),
            measured.failure or ("refused" if oversize else status),
            measured.latency_ms,
            round(measured.seconds, 3),
            round(measured.build_seconds, 3),
            measured.engine,
            gates,
            measured.message or "; ".join(oversize or misses),
        )

    def _learn(self, route: Route, trial: Trial, measured: Measurement) -> None:
        at_load = self.space.part(route, "runtime", *(() if self.compiles else ("builder",)))
        identity = digests.of_value([trial.engine, at_load]) if trial.engine else None
        # To a search, a dropped route is just a slow one.
        status = "passed" if trial.status == "slow" else trial.status
        latency = trial.latency_ms if status in ("passed", "inaccurate") else None
        self._outcomes[route] = Outcome(status, latency, identity)
        self._seconds += trial.seconds
        self._candidates.pop(route, None)
        if trial.status == "passed" and self.space.allows(route):
            self._candidates[route] = self._outcomes[route]
            self._fastest_ms = min(self._fastest_ms, self._outcomes[route].cost)
            self._noises.append(measured.noise)

    def finalists(self) -> list[Route]:
        noise = statistics.median(self._noises[:16] or [0.0])
        chosen = selection.finalists(self.space, self._candidates, self.settings.finalists, noise)
        return list(dict.fromkeys([*chosen, *self._candidates.keys() & {self._safest()}]))

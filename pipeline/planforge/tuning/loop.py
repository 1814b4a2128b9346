"""Driving a search within a budget."""

import contextlib
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from planforge.accuracy.gate import Gate
from planforge.io import digests
from planforge.precision.registry import lowest_precision
from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search import selection
from planforge.search.forecast import forecast
from planforge.search.strategy import Outcome, Search
from planforge.tuning.settings import TuneSettings
from planforge.tuning.trials.engines import EngineStore
from planforge.tuning.trials.executors import Ahead, Executor
from planforge.tuning.trials.journal import Journal
from planforge.tuning.trials.measurement import Measurement
from planforge.tuning.trials.results import TRIAL_LOG_VERSION, Trial, TrialStatus
from planforge.tuning.trials.runner import Runner

DEFAULT = Route()
_RECENT = 2  # a search often returns to a route that it has just built, with another runtime knob
_RECENT_GRAPHS = 8
_CLEARLY_SLOWER = 1.5


class Progress(Protocol):
    def note(self, text: str) -> None: ...

    def started(self, index: int, route: Route) -> None: ...

    def finished(self, trial: Trial, route: Route, reused: bool) -> None: ...


@dataclass
class Loop:
    """Trials count in the order in which they are proposed, whichever worker finishes first."""

    engines: EngineStore
    gate: Gate
    executor: Executor
    journal: Journal
    settings: TuneSettings
    progress: Progress
    compiles: bool  # whether builder knobs end up in the engine's bytes
    trials: dict[Route, Trial] = field(default_factory=dict)
    _outcomes: dict[Route, Outcome] = field(default_factory=dict)
    _early: dict[Route, Outcome] = field(default_factory=dict)  # measured, but not yet proposed
    _candidates: dict[Route, Outcome] = field(default_factory=dict)  # those that could ship
    _leaders: list[Route] = field(default_factory=list)  # those whose engines are kept
    _graphs: dict[str, Route] = field(default_factory=dict)  # the last used come last
    _noises: list[float] = field(default_factory=list)
    _seconds: float = 0.0
    _fastest_ms: float = math.inf

    @property
    def space(self) -> Space:
        return self.engines.space

    @property
    def runner(self) -> Runner:
        return self.executor.runner

    def run(self, start: Callable[[], Search]) -> None:
        def ahead(batch: Sequence[Route], position: int) -> Ahead:
            return lambda: self._ahead(batch[position + 1 :], start)

        for position, route in enumerate(self._anchors):
            self.attempt(route, in_full=True, ahead=ahead(self._anchors, position))
        search = start()
        with contextlib.suppress(StopIteration):
            batch = next(search)
            while True:
                for position, route in enumerate(batch):
                    if route not in self.trials and not self._spent():
                        self.attempt(route, ahead=ahead(batch, position))
                if not all(route in self.trials for route in batch):
                    break
                batch = search.send([self._outcomes[route] for route in batch])
        safest = self._safest()
        self.executor.settle()
        if safest not in self.trials and not (self._candidates and self._spent()):
            self.attempt(safest, in_full=True)

    @property
    def _anchors(self) -> list[Route]:
        return list(dict.fromkeys((DEFAULT, self.space.baseline)))

    def _ahead(self, batch: Sequence[Route], start: Callable[[], Search]) -> Iterator[Route]:
        most = self.settings.budget.trials
        left = None if most is None else max(most - len(self.trials) - 1, 0)
        routes: Iterator[Route] = itertools.islice((r for r in batch if r not in self.trials), left)
        # A lone worker only has its next graph written, and a wrong guess must not hold it up.
        if self.executor.width > 1 or self.compiles:
            known = self._early | self._outcomes
            routes = itertools.chain(routes, forecast(start, self.space, known, most))
        return (route for route in routes if not self.journal.get(self._key(route)))

    def _key(self, route: Route) -> str:
        return self.engines.key(route, "builder", "compiler", "runtime")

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

    def attempt(
        self, route: Route, in_full: bool = False, again: bool = False, ahead: Ahead = tuple
    ) -> None:
        """`again` is journalled apart, so that a resumed search hears what the first one did."""
        index = self.trials[route].index if again else len(self.trials)
        too_slow_ms = math.inf if in_full else _CLEARLY_SLOWER * self._fastest_ms
        key = self._key(route) + " again" * again
        measured = self.journal.get(key)
        reused = route not in self._early
        if measured is None or not self._holds(route, measured, too_slow_ms, in_full, again):
            self.progress.started(index, route)
            for done, result in self.executor.measure(route, too_slow_ms, ahead):
                self.journal.add(key if done == route else self._key(done), result)
                self._early[done] = self._outcome(done, self._judge(0, done, result))
            measured, reused = self.journal.get(key), False
            assert measured
        self._early.pop(route, None)
        trial = self.trials[route] = self._judge(index, route, measured)
        self._learn(route, trial, measured)
        self.progress.finished(trial, route, reused)
        if not reused and not again:
            self._delete_losers(route)

    def _holds(
        self, route: Route, measured: Measurement, too_slow_ms: float, in_full: bool, again: bool
    ) -> bool:
        """Whether a journalled measurement can stand for a new one."""
        if measured.failure and route not in self._early:
            # It may have been the machine's, and without these routes there may be no release.
            limit = measured.deadline_seconds or math.inf
            return not in_full and self.settings.deadline_seconds <= limit
        if again:
            built = self.engines.find(route)
            return built is not None and built.sha256 == measured.engine
        return not measured.dropped or (measured.latency_ms or 0) > too_slow_ms

    def _delete_losers(self, latest: Route) -> None:
        graph = self.engines.key(latest)
        self._graphs.pop(graph, None)
        self._graphs = dict([*self._graphs.items(), (graph, latest)][-_RECENT_GRAPHS:])
        wanted = {
            DEFAULT,
            *self._leaders,
            *itertools.islice(reversed(self.trials), _RECENT),
            *itertools.islice(reversed(self._early), 2 * self.executor.width),
            *self.executor.under_way(),
        }
        self.engines.keep_only(wanted, {*wanted, *self._graphs.values()})

    def _judge(self, index: int, route: Route, measured: Measurement) -> Trial:
        precision = lowest_precision(measured.variant.precision_share if measured.variant else ())
        gates = tuple(self.gate.judge(measured.scores, "selection", precision))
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

    def _outcome(self, route: Route, trial: Trial) -> Outcome:
        at_load = self.space.part(route, "runtime", *(() if self.compiles else ("builder",)))
        identity = digests.of_value([trial.engine, at_load]) if trial.engine else None
        # To a search, a dropped route is just a slow one.
        status = "passed" if trial.status == "slow" else trial.status
        latency = trial.latency_ms if status in ("passed", "inaccurate") else None
        return Outcome(status, latency, identity)

    def _learn(self, route: Route, trial: Trial, measured: Measurement) -> None:
        self._outcomes[route] = self._outcome(route, trial)
        self._seconds += trial.seconds
        self._candidates.pop(route, None)
        if trial.status == "passed" and self.space.allows(route):
            self._candidates[route] = self._outcomes[route]
            self._fastest_ms = min(self._fastest_ms, self._outcomes[route].cost)
            self._noises.append(measured.noise)
            # Among the leaders alone, so that a trial costs the same however many came before.
            rivals = (r for r in (*self._leaders, route) if r in self._candidates)
            self._leaders = self._best_of({r: self._candidates[r] for r in rivals})

    def finalists(self) -> list[Route]:
        return self._best_of(self._candidates)

    def _best_of(self, candidates: dict[Route, Outcome]) -> list[Route]:
        noise = statistics.median(self._noises[:16] or [0.0])
        chosen = selection.finalists(self.space, candidates, self.settings.finalists, noise)
        return list(dict.fromkeys([*chosen, *candidates.keys() & {self._safest()}]))

"""Trials: taken from the journal or measured, judged, and their engines kept or deleted."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from planforge import progress
from planforge.accuracy import corner_scores
from planforge.accuracy.gate import Gate
from planforge.io import digests
from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search import selection
from planforge.search.comparison import MIN_GAIN
from planforge.search.strategy import CLEARLY_SLOWER, Outcome
from planforge.tuning.clock import Clock, OutOfTime
from planforge.tuning.settings import TuneSettings
from planforge.tuning.trials import judging
from planforge.tuning.trials.engines import EngineStore
from planforge.tuning.trials.executors import Ahead, Executor
from planforge.tuning.trials.journal import Journal
from planforge.tuning.trials.measurement import Measurement
from planforge.tuning.trials.results import Trial
from planforge.tuning.trials.runner import Runner

DEFAULT = Route()
_RECENT = 2  # a search often returns to a route that it has just built, with another runtime knob
_RECENT_GRAPHS = 8
_DRIFT = 0.03  # less than this may be one timing's luck


class Progress(Protocol):
    def note(self, text: str) -> None: ...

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
    clock: Clock
    compiles: bool  # whether builder knobs end up in the engine's bytes
    space: Space  # the engines' own, or a part of it
    first_seconds: float = 0  # an estimate for the first trial, which is only shown
    spent_budget: str | None = None  # the key of the one that kept a route out
    trials: dict[Route, Trial] = field(default_factory=dict)
    outcomes: dict[Route, Outcome] = field(default_factory=dict)
    early: dict[Route, Outcome] = field(default_factory=dict)  # measured, but not yet proposed
    _candidates: dict[Route, Outcome] = field(default_factory=dict)  # those that could ship
    _leaders: list[Route] = field(default_factory=list)  # those whose engines are kept
    _graphs: dict[str, Route] = field(default_factory=dict)  # the last used come last
    _noises: list[float] = field(default_factory=list)
    fastest_ms: float = math.inf
    too_slow_ms: float = math.inf  # to be worth checking. A route in doubt does not lower it
    reserves: list[Route] = field(default_factory=list)  # in case the fastest all fail validation
    doubtful: set[Route] = field(default_factory=set)  # they missed at a corner, if only narrowly
    takes_drafts: bool = False  # as a route's first measurement
    trials_after: Callable[[Route], float] = lambda _: 0  # an estimate, which is only shown

    @property
    def runner(self) -> Runner:
        return self.executor.runner

    def key(self, route: Route) -> str:
        return self.engines.key(route, "builder", "compiler", "runtime") + self.settings.timed_as

    @property
    def safest(self) -> Route:
        """The baseline, on the top rung if a named precision puts it on a ladder."""
        baseline = self.space.baseline
        tops = {axis.name: axis.values[-1] for axis in self.space.active(baseline) if axis.ladder}
        return self.space.step(baseline, tops)

    @property
    def plain_routes(self) -> list[Route]:
        """The plain route, and what is left of it for a model that no CUDA graph can hold."""
        plain = self.space.plain
        return [plain, Route(self.space.part(plain, "graph"))] if plain else []

    @property
    def plain(self) -> Route | None:
        """The route that a user would have built, if it has run."""
        tried = (route for route in self.plain_routes or [DEFAULT] if route in self.trials)
        return next((route for route in tried if self.trials[route].latency_ms), None)

    def attempt(
        self, route: Route, in_full: bool = False, again: bool = False, ahead: Ahead = tuple
    ) -> None:
        """`again` is journalled apart, so that a resumed search hears what the first one did."""
        index = self.trials[route].index if route in self.trials else len(self.trials)
        too_slow_ms = math.inf if in_full else self.too_slow_ms
        key = self.key(route) + " again" * again
        measured = self.journal.get(key)
        reused = route not in self.early
        if measured is None or not self._holds(route, measured, too_slow_ms, in_full, again):
            measured, reused = self._measure(index, route, key, too_slow_ms, again, ahead), False
        self.early.pop(route, None)
        trial = self.trials[route] = self.judge(index, route, measured)
        self._learn(route, trial, measured)
        self.clock.count(trial, reused, self.runner.workload, measured.load_seconds)
        self.progress.finished(trial, route, reused)
        if not reused and not again:
            self._delete_losers(route)

    def _measure(
        self, index: int, route: Route, key: str, too_slow_ms: float, again: bool, ahead: Ahead
    ) -> Measurement:
        self.early.pop(route, None)
        built = self.engines.find(route)
        if built and built.crowded and not self.runner.is_busy():
            self.engines.discard(route)
        expected = self.clock.expected(builds=self.engines.find(route) is None)
        if not again:
            self.clock.check(expected)
        shown, pace = expected or self.first_seconds, self.pace
        with progress.step(f"trial {index + 1}, {route!r}", seconds=shown) as step:
            if shown >= progress.QUIET_SECONDS and not again:
                step.afterwards = self._outlook(route, shown)
            left = math.inf if again else self.clock.left
            for done, result in self.executor.measure(route, too_slow_ms * pace, ahead, left):
                self.keep_early(done, key if done == route else self.key(done), result)
        if route not in self.early:
            raise OutOfTime
        measured = self.journal.get(key)
        assert measured
        return measured

    def _outlook(self, route: Route, own_seconds: float) -> str:
        each = self.clock.expected(builds=True) or own_seconds
        turns = self.trials_after(route) / self.executor.width
        if (left := min(self.clock.left, self.clock.until_the_end)) < math.inf:
            turns = min(turns, (left - own_seconds) // each)
        seconds = turns * each
        return f"then about {seconds:.0f} s of other trials" if 1 <= seconds < math.inf else ""

    def keep_early(self, route: Route, key: str, measured: Measurement) -> None:
        measured = replace(measured, pace=self.pace)
        self.journal.add(key, measured)
        self.early[route] = self._outcome(route, self.judge(0, route, measured), self.pace)

    @functools.cached_property
    def pace(self) -> float:
        """A machine's speed drifts between runs. One journalled route is timed again to see how."""
        known = {
            route: measured
            for key, measured in self.journal.timed().items()
            if (route := Route(measured.route)).keys() <= self.engines.space.axes.keys()
            and not any(name.endswith("_rung") for name in route)  # its ladder may be unknown yet
            and self.key(route) == key
        }
        if not known:
            return 1.0
        route = min(known, key=lambda r: (self.engines.find(r) is None, known[r].latency_ms))
        then = known[route]
        seconds = then.seconds - then.build_seconds * (self.engines.find(route) is not None)
        with progress.step("timing an earlier trial again", seconds=seconds):
            now = dict(self.executor.measure(route, math.inf, tuple))[route]
        if now.crowded or not (now.latency_ms and then.latency_ms):
            return then.pace
        drift = now.latency_ms / then.latency_ms
        return then.pace * (drift if abs(drift - 1) > max(_DRIFT, 2 * then.noise) else 1)

    def _holds(
        self, route: Route, measured: Measurement, too_slow_ms: float, in_full: bool, again: bool
    ) -> bool:
        """Whether a journalled measurement can stand for a new one."""
        is_new = route in self.early
        if measured.draft and (in_full or route in self.trials or not self.takes_drafts):
            return False
        if measured.crowded and not is_new and not self.runner.is_busy():
            return False
        if measured.failure and not is_new:
            # It may have been the machine's, and without these routes there may be no release.
            limit = measured.deadline_seconds or math.inf
            return not in_full and self.settings.deadline_seconds <= limit
        if again:
            built = self.engines.find(route)
            return built is not None and built.sha256 == measured.engine
        return not measured.dropped or (measured.latency_ms or 0) / measured.pace > too_slow_ms

    def judge(self, index: int, route: Route, measured: Measurement) -> Trial:
        knobs = self.engines.space.values(route)
        trial = judging.judge(measured, index, knobs, self.gate, self.settings.limits)
        return replace(trial, changes=dict(route))

    @functools.cached_property
    def _built_before(self) -> dict[Route, str]:
        """An earlier run's finalists, which this one may have to time in another way.

        They are known by their hashes, as their ladders may not have been read yet.
        """
        present, timed = self.engines.hashes().values(), self.journal.timed().values()
        return {Route(m.route): m.engine for m in timed if m.engine and m.engine in present}

    def _delete_losers(self, latest: Route) -> None:
        graph = self.engines.key(latest)
        self._graphs.pop(graph, None)
        self._graphs = dict([*self._graphs.items(), (graph, latest)][-_RECENT_GRAPHS:])
        wanted = {
            DEFAULT,
            *self.plain_routes,
            *self._leaders,
            *itertools.islice(reversed(self.trials), _RECENT),
            *itertools.islice(reversed(self.early), 2 * self.executor.width),
            *self.executor.under_way(),
        }
        earlier = [sha for route, sha in self._built_before.items() if route not in self.trials]
        self.engines.keep_only(wanted, {*wanted, *self._graphs.values()}, earlier)

    def _outcome(self, route: Route, trial: Trial, pace: float) -> Outcome:
        at_load = self.engines.space.part(
            route, "runtime", *(() if self.compiles else ("builder",))
        )
        identity = digests.of_value([trial.engine, at_load]) if trial.engine else None
        # To a search, a dropped route is just a slow one.
        status = "passed" if trial.status == "slow" else trial.status
        latency = trial.latency_ms if status in ("passed", "inaccurate") else None
        latency = latency and latency / pace
        if trial.draft and latency and latency < self.fastest_ms < latency * MIN_GAIN:
            latency = self.fastest_ms  # so small a lead is not worth a build, nor a new course
        return Outcome(status, latency, identity)

    def _learn(self, route: Route, trial: Trial, measured: Measurement) -> None:
        self.outcomes[route] = self._outcome(route, trial, measured.pace)
        self._candidates.pop(route, None)
        self.doubtful.discard(route)
        if corner_scores.misses(self.gate, measured.scores, measured.corner_scores):
            self.doubtful.add(route)
        if trial.status == "passed" and not trial.draft and self.space.allows(route):
            self._candidates[route] = self.outcomes[route]
            self.fastest_ms = min(self.fastest_ms, self.outcomes[route].cost)
            if route not in self.doubtful:
                self.too_slow_ms = min(self.too_slow_ms, CLEARLY_SLOWER * self.outcomes[route].cost)
            self.clock.is_binding = True
            self._noises.append(measured.noise)
            # Among the leaders alone, so that a trial costs the same however many came before.
            rivals = (r for r in (*self._leaders, route) if r in self._candidates)
            self._leaders = self._best_of({r: self._candidates[r] for r in rivals})

    def finalists(self) -> list[Route]:
        return self._best_of(self._candidates, self.clock.further_finalists)

    def _best_of(self, candidates: dict[Route, Outcome], further: float = math.inf) -> list[Route]:
        noise = statistics.median(self._noises[:16] or [0.0])
        chosen = selection.finalists(
            self.space, candidates, self.settings.finalists, noise, further
        )
        sure = [route for route in candidates if route not in self.doubtful]
        sure.sort(key=lambda route: (candidates[route].cost, len(route)))
        safer = (*sure[:1], *self.reserves, *self.plain_routes, self.safest)
        return list(dict.fromkeys([*chosen, *(r for r in safer if r in candidates)]))

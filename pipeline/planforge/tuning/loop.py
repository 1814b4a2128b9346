"""Driving a search within a budget."""

import contextlib
from dataclasses import dataclass, field
from typing import Protocol

from planforge.graph.facts import lowest_precision
from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search.strategy import Outcome, Search, Status
from planforge.trials.journal import Journal
from planforge.trials.results import TRIAL_LOG_VERSION, Trial
from planforge.trials.runner import Runner
from planforge.tuning.settings import TuneSettings

DEFAULT = Route()
_RECENT = 2  # a search often returns to a route that it has just built, with another runtime knob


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
    trials: dict[Route, Trial] = field(default_factory=dict)

    def run(self, search: Search) -> None:
        for route in dict.fromkeys((DEFAULT, self.space.baseline)):
            self.attempt(route)
        with contextlib.suppress(StopIteration):
            batch = next(search)
            while True:
                for route in batch:
                    if route not in self.trials and self._spent():
                        return
                    if route not in self.trials:
                        self.attempt(route)
                outcomes = (self.trials[route] for route in batch)
                batch = search.send([Outcome(t.status, t.latency_ms) for t in outcomes])

    def _spent(self) -> bool:
        """Counts reused trials too, so a resumed search stops where an undisturbed one would."""
        budget, seconds = self.settings.budget, sum(t.seconds for t in self.trials.values())
        over_trials = budget.trials is not None and len(self.trials) >= budget.trials
        return over_trials or (budget.seconds is not None and seconds >= budget.seconds)

    def attempt(self, route: Route, again: bool = False) -> None:
        index = self.trials[route].index if again else len(self.trials)
        measured = None if again else self.journal.get(route)
        # A failure may have been the machine's. If the search cannot even start, try it anew.
        if measured and measured.failure and route in (DEFAULT, self.space.baseline):
            measured = None
        reused = measured is not None
        if measured is None:
            self.progress.started(index, route)
            measured = self.runner.measure(route)
            self.journal.add(measured)
        precision = lowest_precision(measured.variant.precision_share if measured.variant else ())
        gates = tuple(self.runner.gate.judge(measured.scores, "selection", precision))
        misses = [str(result) for result in gates if not result.passed]
        status: Status = measured.failure or ("inaccurate" if misses else "passed")
        self.trials[route] = Trial(
            TRIAL_LOG_VERSION,
            index,
            self.space.values(route),
            status,
            measured.latency_ms,
            round(measured.seconds, 3),
            round(measured.build_seconds, 3),
            measured.engine,
            gates,
            measured.message or "; ".join(misses),
        )
        self.progress.finished(self.trials[route], route, reused)
        if not reused:
            wanted = {DEFAULT, *self.finalists(), *list(self.trials)[-_RECENT:]}
            self.runner.engines.keep_only(wanted, wanted)

    def finalists(self) -> list[Route]:
        """The fastest routes that passed, the baseline, and the fastest on the safest graph.

        The fastest few tend to share one graph, and to fail validation together.
        """
        baseline = self.space.baseline
        passed = [r for r, t in self.trials.items() if t.status == "passed" and self._allowed(r)]
        passed.sort(key=lambda route: self.trials[route].latency_ms or 0)
        safest = self.space.part(baseline, "graph")
        safe = [route for route in passed if self.space.part(route, "graph") == safest]
        chosen = (
            *passed[: self.settings.finalists],
            *safe[:1],
            *(r for r in safe if r == baseline),
        )
        return list(dict.fromkeys(chosen))

    def _allowed(self, route: Route) -> bool:
        """The default route is only reported when a named precision or a fixed knob excludes it."""
        return self.space.change(route, {}) == route

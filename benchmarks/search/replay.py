"""Searching a space whose every route was measured once."""

import json
import math
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

from planforge.errors import PlanforgeError
from planforge.routes.knob import Knob
from planforge.routes.route import Route
from planforge.routes.space import Axis, Space
from planforge.search.strategy import Outcome

from . import tuner

NEAR = 1.02


@dataclass(frozen=True)
class Recording:
    space: Space
    outcomes: dict[Route, Outcome]

    @property
    def routes(self) -> list[Route]:
        return [route for route in self.outcomes if self.space.allows(route)]

    @property
    def best(self) -> float:
        return min(self.outcomes[route].cost for route in self.routes)

    def gap(self, name: str, seed: int, trials: int) -> float:
        """The shipped route's latency over the best. The playoff sees the recorded latencies."""
        outcomes = tuner.search(name, self.space, seed, trials, self._build)
        route = tuner.ship(self.space, outcomes, lambda r: outcomes[r].cost, 0, random.Random(seed))
        return outcomes[route].cost / self.best

    def _build(self, route: Route) -> Outcome:
        # A space with a fixed knob excludes the default route, so a recording may lack it.
        return self.outcomes.get(route, Outcome("refused"))


def read(path: Path) -> Recording:
    written = json.loads(path.read_text(encoding="utf-8"))
    axes = []
    for entry in written["axes"]:
        values, default = tuple(entry["values"]), entry["default"]
        start = default if default in values else values[0]
        when = {name: tuple(wanted) for name, wanted in (entry.get("when") or {}).items()}
        knob = Knob(entry["name"], entry["layer"], default, values, "")
        guess = entry.get("guess") or start
        axes.append(Axis(knob, values, start, guess, when, entry.get("ladder", False)))
    outcomes = {
        Route(trial["route"]): Outcome(trial["status"], trial["latency_ms"], trial.get("identity"))
        for trial in written["trials"]
    }
    recording = Recording(Space(axes), outcomes)
    if missing := [route for route in recording.space.routes() if route not in outcomes]:
        problem = f"{path} lacks {len(missing)} routes, such as: {missing[0]}."
        raise PlanforgeError(f"{problem}\nFix: measure the space with tune.search=full.")
    if recording.best == math.inf:
        raise PlanforgeError(f"No route in {path} passed.\nFix: record a space in which one does.")
    return recording


def report(recording: Recording, seeds: dict[str, range]) -> str:
    routes = recording.routes
    near = sum(recording.outcomes[route].cost <= recording.best * NEAR for route in routes)
    trials = len(routes) // 4
    lines = [
        f"Replayed: {len(routes)} routes, {near} of them ({near / len(routes):.1%}) within 2% of "
        f"the best, {recording.best:.4g} ms. Each search gets {trials} trials.",
        "",
        "| Search | Seeds | Median gap to the best | Worst gap | Runs that end within 2% |",
        "|---|---|---|---|---|",
    ]
    for name, own in seeds.items():
        gaps = [recording.gap(name, seed, trials) for seed in own]
        share = statistics.fmean(gap <= NEAR for gap in gaps)
        figures = f"{statistics.median(gaps) - 1:.1%} | {max(gaps) - 1:.1%} | {share:.0%}"
        lines.append(f"| `{name}` | {len(own)} | {figures} |")
    return "\n".join(lines)

"""When a search builds drafts, and which of them it builds again alone.

Builds that overlap disturb each other's kernel timings. So a draft can show that a route is
fast, but never that it is slow, and it never ships.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

from planforge.routes.route import Route
from planforge.tuning.loop import Loop
from planforge.tuning.trials.draft_builds import DraftBuilds
from planforge.tuning.trials.executors import Ahead

_SHARE_ALONE = 1 / 3  # of the budget, at its end
_EACH_FURTHER = 0.5  # of a build alone, as drafts take turns on the GPU to time their kernels
_SPARES = 2  # routes looked at for each build, as some turn out to have another's engine


class Drafting:
    def __init__(self, loop: Loop, builds: DraftBuilds) -> None:
        self._loop, self._builds = loop, builds
        loop.takes_drafts = True

    def needs_a_build(self, route: Route) -> bool:
        loop = self._loop
        is_known = route in loop.trials or loop.journal.get(loop.key(route))
        return not (is_known or route in self._builds.begun or loop.engines.find(route))

    def _expected(self, count: int) -> float:
        return self._loop.clock.expected(builds=True) * (1 + _EACH_FURTHER * (count - 1))

    @property
    def affordable(self) -> int:
        """How many drafts could begin now, and leave time for builds alone. 0 or at least 2."""
        clock = self._loop.clock
        spare = clock.left - max(_SHARE_ALONE * (clock.seconds or 0), self._expected(1))
        counts = range(2, self._builds.width + 1)
        return max((count for count in counts if self._expected(count) <= spare), default=0)

    def draft(self, route: Route, ahead: Ahead) -> None:
        """With the routes that will probably follow, once an engine could ship."""
        loop, builds = self._loop, replace(self._builds, width=self.affordable)
        if not (loop.finalists() and self.needs_a_build(route)):
            return
        following = filter(self.needs_a_build, ahead())
        routes = list(dict.fromkeys([route, *itertools.islice(following, _SPARES * builds.width)]))
        if len(routes) == 1:
            return
        loop.executor.settle()
        one_trial, timings = loop.clock.expected(True), builds.width * loop.clock.expected(False)
        pace, seconds = loop.pace, loop.clock.left - timings - one_trial
        too_slow_ms = loop.too_slow_ms * pace
        expected = self._expected(min(len(routes), builds.width))
        for done, measured in builds.measure(routes, too_slow_ms, seconds, expected):
            loop.keep_early(done, loop.key(done), measured)

    def promote(self, route: Route) -> None:
        """A draft that leads is built alone before the strategy hears of it."""
        loop = self._loop
        if loop.trials[route].draft and loop.outcomes[route].cost < loop.fastest_ms:
            loop.attempt(route)

    def count_the_rest(self, has_room: Callable[[Route], bool]) -> None:
        """Drafts that the strategy has not come to are trials too: they are paid for."""
        loop = self._loop
        for route in filter(has_room, list(loop.early)):
            loop.attempt(route)

    def finish(self) -> None:
        """Builds every draft's route alone while time lasts, the fastest accurate one first."""
        loop = self._loop
        loop.takes_drafts = False
        drafts = {
            route: (outcome.cost, outcome.latency_ms or 0)
            for route, outcome in loop.outcomes.items()
            if loop.trials[route].draft
        }
        for route in sorted(drafts, key=drafts.__getitem__):
            loop.attempt(route)

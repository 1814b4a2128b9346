"""When a search builds drafts, and which of them it builds again alone.

Builds that overlap disturb each other's kernel timings. So a draft can show that a route is
fast, but never that it is slow, and it never ships.
"""

import itertools
from collections.abc import Callable

from planforge.routes.route import Route
from planforge.search.strategy import CLEARLY_SLOWER
from planforge.tuning.loop import Loop
from planforge.tuning.trials.draft_builds import DraftBuilds
from planforge.tuning.trials.executors import Ahead

_SHARE_ALONE = 1 / 3  # of the budget, at its end
_SLOWDOWN = 2.0  # builds in company are expected to take this many times as long
_SPARES = 2  # routes looked at for each build, as some turn out to have another's engine


class Drafting:
    def __init__(self, loop: Loop, builds: DraftBuilds) -> None:
        self._loop, self._builds = loop, builds
        loop.takes_drafts = True

    def _needs_a_build(self, route: Route) -> bool:
        loop = self._loop
        is_known = route in loop.trials or loop.journal.get(loop.key(route))
        return not (is_known or route in self._builds.begun or loop.engines.find(route))

    def is_too_late_for(self, route: Route) -> bool:
        clock = self._loop.clock
        kept = max(_SHARE_ALONE * (clock.seconds or 0), (1 + _SLOWDOWN) * clock.expected(True))
        return self._needs_a_build(route) and clock.left < kept

    def draft(self, route: Route, ahead: Ahead) -> None:
        """With the routes that will probably follow, once an engine could ship."""
        loop, builds = self._loop, self._builds
        if not (loop.finalists() and self._needs_a_build(route)):
            return
        following = filter(self._needs_a_build, ahead())
        routes = list(dict.fromkeys([route, *itertools.islice(following, _SPARES * builds.width)]))
        if len(routes) == 1:
            return
        loop.executor.settle()
        one_trial, timings = loop.clock.expected(True), builds.width * loop.clock.expected(False)
        pace, seconds = loop.pace, loop.clock.left - timings - one_trial
        too_slow_ms = CLEARLY_SLOWER * loop.fastest_ms * pace
        for done, measured in builds.measure(routes, too_slow_ms, seconds, _SLOWDOWN * one_trial):
            loop.keep_early(done, loop.key(done), measured)

    def promote(self, route: Route) -> None:
        """A draft that leads is built alone before the strategy hears of it."""
        loop = self._loop
        if loop.trials[route].draft and loop.outcomes[route].cost < loop.fastest_ms:
            loop.attempt(route)

    def finish(self, has_room: Callable[[Route], bool]) -> None:
        """Builds every draft's route alone while time lasts, the fastest accurate one first."""
        loop = self._loop
        loop.takes_drafts = False
        drafts = {
            route: (outcome.cost, outcome.latency_ms or 0)
            for route, outcome in (loop.early | loop.outcomes).items()
            if (measured := loop.journal.get(loop.key(route))) and measured.draft
        }
        for route in filter(has_room, sorted(drafts, key=drafts.__getitem__)):
            loop.attempt(route)

"""Which route is tried when: a strategy's own, and those that every search measures."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from planforge.precision.registry import PRECISIONS
from planforge.routes.route import Route
from planforge.search.forecast import forecast
from planforge.search.strategy import Search
from planforge.shapes import packing
from planforge.tuning.clock import OutOfTime
from planforge.tuning.drafting import Drafting
from planforge.tuning.lazy_ladders import LazyLadders
from planforge.tuning.loop import DEFAULT, Loop

Start = Callable[[], Search]  # in the space as it is then
_WORTH_A_LADDER = 1.1  # as the speed that is at stake
_MOST_FORESEEN = 50


class Order:
    def __init__(
        self, loop: Loop, ladders: LazyLadders, start: Start, drafting: Drafting | None = None
    ) -> None:
        self._loop, self._ladders, self._start, self._drafting = loop, ladders, start, drafting
        self._most = loop.settings.budget.trials
        loop.trials_after = self._trials_after

    def run(self, guess_first: bool) -> None:
        """With `guess_first`, a budget that ends early has been spent on what is likely to ship."""
        loop = self._loop
        with self._while_time_lasts():
            if not guess_first:
                self._try_anchors()
            while not self._follow():
                pass
        if drafting := self._drafting:
            self._drafting = None
            with self._while_time_lasts():
                drafting.count_the_rest(self._has_room)
                drafting.finish()
                while not self._follow():  # a draft may have misled it
                    pass
        with self._while_time_lasts():
            self._try_anchors()
            if (plain := loop.space.plain) and loop.plain is None and plain in loop.trials:
                self._try(loop.plain_routes[-1])
        loop.executor.settle()
        with self._while_time_lasts():
            while not loop.finalists() and self._learn_for(loop.safest):
                pass
            if not self._ladders.needed_for(loop.safest):
                self._try(loop.safest, must=not loop.finalists())
            self._try_reserves()

    def _try_reserves(self) -> None:
        """What the leader gains must not all be lost if it fails validation."""
        loop = self._loop
        leader = next(iter(loop.finalists()), DEFAULT)
        if packing.KNOB in leader:  # it gains much at any precision
            self._reserve(self._unquantized(leader))
        costs = (loop.outcomes[r].cost for r in loop.finalists() if r not in loop.doubtful)
        if leader not in loop.doubtful or not self._has_room(None):
            return
        if min(costs, default=math.inf) > _WORTH_A_LADDER * loop.outcomes[leader].cost:
            loop.clock.check(loop.clock.expected(builds=True))
            surer = self._ladders.beyond_doubt(leader)
            loop.space = self._ladders.space
            self._reserve(surer)

    def _reserve(self, route: Route | None) -> None:
        loop = self._loop
        if route is not None and loop.space.allows(route) and self._has_room(route):
            loop.reserves.append(route)
            if (trial := loop.trials.get(route)) is None or trial.status == "slow" or trial.draft:
                loop.attempt(route, in_full=True, again=bool(trial and not trial.draft))

    def _unquantized(self, route: Route) -> Route | None:
        """The same route in the plain precision, if that could be built at once."""
        space = self._loop.space
        if not PRECISIONS[route.get("precision", "fp32")].needs_scales:
            return None
        precision = (space.plain or space.baseline).get("precision", "fp32")
        safer = space.change(route, {"precision": precision})
        return safer if space.allows(safer) and not self._ladders.needed_for(safer) else None

    @contextlib.contextmanager
    def _while_time_lasts(self) -> Iterator[None]:
        try:
            yield
        except OutOfTime:
            self._loop.spent_budget = "tune.budget.seconds"

    @property
    def _anchors(self) -> list[Route]:
        """The routes that the winner is compared with, or that stand in for it."""
        space = self._loop.space
        always = list(dict.fromkeys((DEFAULT, space.baseline)))
        has_room = self._most is None or self._most > len(always) + 1
        return [*always, *filter(None, [space.plain if has_room else None])]

    def _try_anchors(self) -> None:
        self._learn_for(self._loop.space.baseline)
        anchors = self._anchors
        for position, route in enumerate(anchors):
            self._try(route, anchors[position + 1 :])

    def _follow(self) -> bool:
        """False if the space has changed. The strategy then starts again, and hears what it did."""
        loop, search = self._loop, self._start()
        with contextlib.suppress(StopIteration):
            batch = next(search)
            while True:
                for position, route in enumerate(batch):
                    if self._is_too_late_to_draft(route):
                        return True
                    self._keep_the_rewrites()
                    if self._has_room(route) and self._learn_for(route):
                        return False
                    self._try(route, batch[position + 1 :])
                if not all(route in loop.trials for route in batch):
                    break
                batch = search.send([loop.outcomes[route] for route in batch])
        return True

    def _keep_the_rewrites(self) -> None:
        """Mending an inaccurate guess may take all the time there is, so its rewrites go first."""
        loop, guess = self._loop, self._loop.space.first_guess
        missed = guess in loop.trials and loop.trials[guess].status == "inaccurate"
        if loop.clock.seconds and missed and (safer := self._unquantized(guess)) is not None:
            self._try(safer)

    def _is_too_late_to_draft(self, route: Route) -> bool:
        drafting = self._drafting
        if not drafting or drafting.affordable or route in self._loop.trials:
            return False
        return bool(self._ladders.needed_for(route)) or drafting.needs_a_build(route)

    def _learn_for(self, route: Route) -> bool:
        needed = [] if route in self._loop.trials else self._ladders.needed_for(route)
        for precision in needed:
            self._loop.executor.settle()
            self._loop.clock.check(self._loop.clock.expected(builds=True))
            self._ladders.learn(precision)
            self._loop.space = self._ladders.space
        return bool(needed)

    def _has_room(self, route: Route | None) -> bool:
        counted = {*self._loop.trials, *self._anchors}
        return route in counted or self._most is None or len(counted) < self._most

    def _try(self, route: Route, following: Sequence[Route] = (), must: bool = False) -> None:
        loop = self._loop
        if not (must or self._has_room(route)):
            loop.spent_budget = "tune.budget.trials"
        elif route not in loop.trials:
            in_full = (*self._anchors, *loop.plain_routes, loop.safest)
            ahead = functools.partial(self._ahead, route, following)
            if self._drafting and route not in in_full:
                self._drafting.draft(route, lambda: (r for r in ahead() if r not in in_full))
            loop.attempt(route, route in in_full, ahead=ahead)
            if self._drafting:
                self._drafting.promote(route)

    def _forecast(self) -> Iterator[Route]:
        loop = self._loop
        return forecast(self._start, loop.space, loop.early | loop.outcomes, self._most)

    def _trials_after(self, current: Route) -> float:
        """A search whose end is not in sight is taken to use up its budget."""
        counted = {*self._loop.trials, current}
        room = math.inf if self._most is None else self._most - len(counted)
        routes = list(itertools.islice(self._forecast(), _MOST_FORESEEN))
        if len(routes) == _MOST_FORESEEN:
            return room
        return min(len({*routes, *self._anchors} - counted), room)

    def _ahead(self, current: Route, following: Sequence[Route]) -> Iterator[Route]:
        """The routes that will probably be tried next, as far as they can be written already."""
        loop, counted = self._loop, {*self._loop.trials, *self._anchors, current}
        routes: Iterator[Route] = iter(following)
        # A lone worker only has its next graph written, and a wrong guess must not hold it up.
        if loop.executor.width > 1 or loop.compiles:
            routes = itertools.chain(routes, self._forecast(), self._anchors)
        for route in routes:
            fits = route in counted or self._most is None or len(counted) < self._most
            if fits and route != current and not self._ladders.needed_for(route):
                counted.add(route)
                if route not in loop.trials and not loop.journal.get(loop.key(route)):
                    yield route

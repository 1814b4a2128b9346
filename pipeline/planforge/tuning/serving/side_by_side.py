"""The finalists timed again in turns, each at its own best point."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from planforge.errors import PlanforgeError
from planforge.routes.route import Route
from planforge.runtime.manifest import Serving, ServingPoint
from planforge.tuning.loop import Loop
from planforge.tuning.retiming import Retimed, in_turns, round_seconds
from planforge.tuning.serving import points
from planforge.tuning.serving import rounds as serving_rounds
from planforge.tuning.serving.goal import Meter
from planforge.tuning.trials.runner import Runner
from planforge.workers.client import LoadedEngine
from planforge.workers.overlapping_calls import Traffic

Place = tuple[int, int]  # a batch size and a number of streams


def retime_serving(loop: Loop, runner: Runner, routes: Sequence[Route]) -> Retimed:
    """A route that now misses the limit moves to its next best point, and all are timed anew.

    If time remains, each is also tried at the leader's point, as noise may have misled the search
    for its own.
    """
    goal, meters = runner.goal, dict[Route, Meter]()
    assert goal
    chosen = {route: own for route in routes if (own := loop.trials[route].serving)}
    places = {route: [own.where] for route, own in chosen.items()}
    tried = {route: {own.where} for route, own in chosen.items()}
    seconds, limit = round_seconds(goal.timing), goal.limit_ms

    def start(route: Route, engine: LoadedEngine) -> Callable[[int], dict[Place, Traffic]]:
        meter = meters[route] = goal.meter(engine)
        return lambda _: {where: meter.traffic(*where, *seconds) for where in places[route]}

    def point(route: Route, where: Place, turns: list[dict[Place, Traffic]]) -> ServingPoint:
        return meters[route].point(*where, [turn[where] for turn in turns])

    def cost(route: Route, turns: list[dict[Place, Traffic]]) -> float:
        rate = point(route, chosen[route].where, turns).samples_per_second
        return runner.workload.samples_per_call * 1000 / rate

    title = "timing the finalists"
    while True:
        size = sum(_device_bytes(loop, r) * max(n for _, n in places[r]) for r in chosen)
        began = time.monotonic()
        count = serving_rounds.count(chosen.values(), goal.timing)
        rounds = in_turns(runner, routes, loop.settings.seed, start, size, count, title)
        title, again = "timing the finalists again, at other batch sizes or streams", False
        has_time = loop.clock.until_the_end > 2 * (time.monotonic() - began)
        for route, own in chosen.items():
            timed = [point(route, where, rounds[route]) for where in places[route]]
            chosen[route] = functools.reduce(Serving.at, [*timed, points.best(timed, limit)], own)
        leader = points.best(chosen.values(), limit)
        for route, own in chosen.items():
            following = points.best(own.points, limit)
            if points.is_within(following, limit) > points.is_within(own, limit):
                chosen[route], again = own.at(following), True
            places[route] = [chosen[route].where]
            tried[route].add(chosen[route].where)
            fits = leader.streams in goal.streams(_device_bytes(loop, route))
            if has_time and fits and leader.where not in tried[route]:
                places[route].append(leader.where)
                tried[route].add(leader.where)
                again = True
        if not again:
            return Retimed(
                {route: [cost(route, [turn]) for turn in each] for route, each in rounds.items()},
                {route: cost(route, each) for route, each in rounds.items()},
                chosen,
            )


def _device_bytes(loop: Loop, route: Route) -> int:
    measured = loop.journal.get(loop.key(route))
    return measured.device_bytes if measured else 0


def within_p99(finalists: list[Route], serving: Mapping[Route, Serving]) -> list[Route]:
    within = [r for r in finalists if points.is_within(serving[r], serving[r].p99_limit_ms)]
    if not within:
        route = min(finalists, key=lambda route: serving[route].p99_ms)
        own = serving[route]
        raise PlanforgeError(
            f"tune.limits.p99_ms is {own.p99_limit_ms:g}, but the lowest p99 of an accurate route, "
            f"`{route!r}`, is {own.p99_ms:.4g} ms, at {own.place}. Nothing is released.\n"
            "Fix: raise the limit, or let the profile take smaller batches."
        )
    return within


def beside_plain(
    serving: Mapping[Route, Serving], route: Route, plain: Route | None
) -> Serving | None:
    if route not in serving or plain is None:
        return serving.get(route)
    own = serving[plain]
    best = next(point for point in own.points if point.where == own.where)
    return replace(serving[route], plain=best, plain_points=own.points)

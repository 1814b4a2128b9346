"""The finalists timed again in turns, each at its own best point."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from planforge.errors import PlanforgeError
from planforge.routes.route import Route
from planforge.runtime.manifest import Serving
from planforge.tuning.loop import Loop
from planforge.tuning.retiming import Retimed, in_turns, round_seconds
from planforge.tuning.serving import points
from planforge.tuning.serving.goal import Meter
from planforge.tuning.trials.runner import Runner
from planforge.workers.client import LoadedEngine
from planforge.workers.overlapping_calls import Traffic


def retime_serving(loop: Loop, runner: Runner, routes: Sequence[Route]) -> Retimed:
    """A route that now misses the limit moves to its next best point, and all are timed anew."""
    goal, meters = runner.goal, dict[Route, Meter]()
    assert goal
    chosen = {route: own for route in routes if (own := loop.trials[route].serving)}
    warmup_s, seconds = round_seconds(goal.timing)

    def start(route: Route, engine: LoadedEngine) -> Callable[[int], Traffic]:
        meter = meters[route] = goal.meter(engine)
        return lambda _: meter.traffic(*chosen[route].where, warmup_s, seconds)

    def cost(route: Route, parts: list[Traffic]) -> float:
        point = meters[route].point(*chosen[route].where, parts)
        return runner.workload.samples_per_call * 1000 / point.samples_per_second

    while True:
        size = sum(_device_bytes(loop, route) * own.streams for route, own in chosen.items())
        rounds, moved = in_turns(runner, routes, loop.settings.seed, start, size), False
        for route, own in chosen.items():
            own = chosen[route] = own.at(meters[route].point(*own.where, rounds[route]))
            following = points.best(own.points, goal.limit_ms)
            if points.is_within(following, goal.limit_ms) > points.is_within(own, goal.limit_ms):
                chosen[route], moved = own.at(following), True
        if not moved:
            return Retimed(
                {route: [cost(route, [part]) for part in each] for route, each in rounds.items()},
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

"""Which routes are timed again after the search, and which of them ships."""

import math
import statistics
from collections.abc import Mapping, Sequence

from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search.comparison import MIN_GAIN, clearly_faster
from planforge.search.strategy import Outcome

_MOST = 12
_REACH = 4  # standard deviations. The fastest trial is itself a lucky one


def finalists(
    space: Space,
    outcomes: Mapping[Route, Outcome],
    count: int,
    noise: float = 0.0,
    further: float = math.inf,
) -> list[Route]:
    """The fastest `count` that passed, the baseline, and the fastest on the baseline's graph.

    The fastest few tend to share one graph, and to fail validation together. The simplest route
    that is about as fast as the fastest joins them. `noise` is the relative standard deviation of
    one trial's latency: routes that it could have pushed down the order join too, at most
    `further` and up to a dozen in all.
    """
    passed = [r for r, outcome in outcomes.items() if outcome.cost < math.inf and space.allows(r)]
    if not passed:
        return []
    passed.sort(key=lambda route: (outcomes[route].cost, len(route)))
    baseline, fastest = space.baseline, outcomes[passed[0]].cost
    most = int(min(_MOST, count + further))
    near = [r for r in passed[:most] if outcomes[r].cost < fastest * (1 + _REACH * noise)]
    level = [r for r in passed if outcomes[r].cost <= fastest * _toll(r, passed[0], baseline)]
    simplest = min(level, key=lambda route: _changes(route, baseline))
    safest = space.part(baseline, "graph")
    safe = [route for route in passed if space.part(route, "graph") == safest]
    chosen = (*passed[:count], *near, simplest, *safe[:1], *(r for r in safe if r == baseline))
    return list(dict.fromkeys(chosen))


def rank(
    routes: Sequence[Route], baseline: Route, rounds: Mapping[Route, Sequence[float]]
) -> list[Route]:
    """The finalists in shipping order, from each one's latency in each interleaved round.

    Only a route that clearly beats the baseline goes before it.
    """
    rivals = [route for route in routes if route != baseline]
    if baseline not in routes:
        return _order(rivals, baseline, rounds)
    ahead = [r for r in rivals if clearly_faster(rounds[baseline], rounds[r], len(rivals))]
    behind = [route for route in rivals if route not in ahead]
    return [*_order(ahead, baseline, rounds), baseline, *_order(behind, baseline, rounds)]


def _order(
    routes: Sequence[Route], baseline: Route, rounds: Mapping[Route, Sequence[float]]
) -> list[Route]:
    """Each place goes to the simplest route that the fastest remaining does not clearly beat."""
    typical = {route: statistics.geometric_mean(rounds[route]) for route in routes}
    left, order = sorted(routes, key=typical.__getitem__), []
    while left:
        level = [
            route
            for route in left
            if typical[route] <= typical[left[0]] * _toll(route, left[0], baseline)
            or not clearly_faster(rounds[route], rounds[left[0]], 1)
        ]
        order.append(min(level, key=lambda route: _changes(route, baseline)))
        left.remove(order[-1])
    return order


def _changes(route: Route, baseline: Route) -> int:
    return sum(route.get(name) != baseline.get(name) for name in {*route, *baseline})


def _toll(simple: Route, rival: Route, baseline: Route) -> float:
    """The speed-up that the rival's extra knobs must earn: 1% for one, rising to 2% for three.

    Two builds of one route differ too, and timing them again cannot tell that luck from a knob.
    """
    extra = max(0, _changes(rival, baseline) - _changes(simple, baseline))
    return math.pow(MIN_GAIN, min(2, math.log2(1 + extra)))

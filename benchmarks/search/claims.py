"""How often a gain is claimed among routes that differ by timing noise alone, or by a true 5%."""

import random
import statistics
from collections.abc import Iterator

from planforge.routes.knob import Knob
from planforge.routes.route import Route
from planforge.routes.space import Axis, Space
from planforge.search.strategy import Outcome

from . import tuner

ROUTES = 30
NOISE = 0.03  # of every timing: a trial's one, and each round of the playoff
GAIN = 1.05
_REPEATS = 5  # timings of the default route, from which the noise is estimated


def claimed(name: str, seed: int, gain: float) -> bool:
    """With a `gain` above 1, one route has it, and only shipping that route counts."""
    chance = random.Random(f"claims {seed}")
    values = tuple(map(str, range(ROUTES)))
    space = Space([Axis(Knob("tactic", "builder", "0", values, ""), values, "0", "0")])
    faster = space.route({"tactic": chance.choice(values[1:])})

    def latency(route: Route) -> float:
        return 1 / gain if route == faster else 1.0

    def build(route: Route) -> Outcome:
        return Outcome("passed", latency(route) * chance.lognormvariate(0, NOISE))

    repeats = [build(space.baseline).cost for _ in range(_REPEATS)]
    noise = statistics.stdev(repeats) / statistics.fmean(repeats)
    outcomes = tuner.search(name, space, seed, ROUTES, build)
    shipped = tuner.ship(space, outcomes, latency, NOISE, chance, noise)
    return shipped == faster if gain > 1 else shipped != space.baseline


def report(seeds: dict[str, range]) -> Iterator[str]:
    yield f"Simulated: {ROUTES} routes with {NOISE:.0%} noise on every timing.\n"
    yield "| Search | Runs | Gain claimed, none there | True 5% gain shipped |"
    yield "|---" * 4 + "|"
    for name, own in seeds.items():
        false, true = (statistics.fmean(claimed(name, s, gain) for s in own) for gain in (1, GAIN))
        yield f"| `{name}` | {len(own)} | {false:.1%} | {true:.1%} |"

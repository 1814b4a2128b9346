"""A simulated compiler with 209 on/off knobs, of which a handful matter."""

import itertools
import math
import random
from dataclasses import dataclass

from planforge.routes.knob import ON_OFF, Knob
from planforge.routes.route import Route
from planforge.routes.space import Axis, Space
from planforge.search.strategy import Outcome

KNOBS = 209
BUILD_NOISE = 0.01
NEW_IDENTITY = 0.3


@dataclass(frozen=True)
class Variant:
    title: str
    effects: tuple[float, float] = (0.03, 0.15)
    identity: bool = True
    hidden_pair: bool = False


VARIANTS = (
    Variant("Standard"),
    Variant("No identity", identity=False),
    Variant("Effects of 1% to 5%", effects=(0.01, 0.05)),
    Variant("A pair that helps only together", hidden_pair=True),
)


class Compiler:
    """Every knob is off by default, so a route's keys are the knobs that it flips."""

    def __init__(self, variant: Variant, seed: int) -> None:
        self._variant, self._seed = variant, seed
        chance = random.Random(f"compiler {seed}")
        names = [f"-k{index:03}" for index in range(KNOBS)]
        knobs = (Knob(name, "compiler", "off", ON_OFF, "") for name in names)
        self.space = Space([Axis(knob, ON_OFF, "off", "off") for knob in knobs])
        unused = iter(chance.sample(names, KNOBS))

        def size() -> float:
            return math.exp(chance.uniform(*map(math.log, variant.effects)))

        def take(count: int) -> list[str]:
            return list(itertools.islice(unused, count))

        count = chance.randint(3, 8)
        harmful = round(count / 3)
        helpful = {name: -size() for name in take(count - harmful)}
        self._effects = helpful | {name: size() for name in take(harmful)}
        pair = chance.sample(list(helpful), 2)
        self._pairs = {tuple(pair): chance.choice((-0.5, 0.5)) * max(helpful[n] for n in pair)}
        self._crashing, self._inaccurate = take(2), take(2)
        self._effects |= {name: -size() for name in self._inaccurate}
        self._visible = {*self._effects, *take(10)}
        useful = list(helpful)
        if variant.hidden_pair:
            hidden = take(2)
            self._pairs[tuple(hidden)] = -size()
            useful += hidden
        masks = itertools.product((0, 1), repeat=len(useful))
        routes = (Route(dict.fromkeys(itertools.compress(useful, mask), "on")) for mask in masks)
        self.optimum = min(map(self.true_latency, routes))
        self._matter = {*self._effects, *useful}

    def true_latency(self, route: Route) -> float:
        changes = [self._effects[name] for name in route if name in self._effects]
        changes += [e for pair, e in self._pairs.items() if all(name in route for name in pair)]
        return math.prod(1 + change for change in changes)

    def built_latency(self, route: Route) -> float:
        """With the build's own noise, which timing it again does not remove."""
        luck = random.Random(f"noise {self._seed} {route}").lognormvariate(0, BUILD_NOISE)
        return self.true_latency(route) * luck

    def idle_knobs(self, route: Route) -> int:
        return sum(name not in self._matter for name in route)

    def build(self, route: Route) -> Outcome:
        if any(name in route for name in self._crashing):
            return Outcome("crashed")
        pairs = [pair for pair in self._pairs if all(name in route for name in pair)]
        identity = repr(([name for name in route if name in self._visible], pairs))
        if random.Random(f"identity {self._seed} {route}").random() < NEW_IDENTITY:
            identity = f"fresh {route}"
        inaccurate = any(name in route for name in self._inaccurate)
        return Outcome(
            "inaccurate" if inaccurate else "passed",
            self.built_latency(route),
            identity if self._variant.identity else None,
        )

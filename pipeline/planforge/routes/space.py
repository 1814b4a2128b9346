"""The set of routes that a search may try."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from planforge.routes.knob import Knob, Layer
from planforge.routes.route import Route


@dataclass(frozen=True)
class Axis:
    knob: Knob
    values: tuple[str, ...]
    start: str  # where a search begins: the default, unless the space leaves it out
    guess: str  # the value that is usually best
    when: dict[str, tuple[str, ...]] = field(default_factory=dict)
    ladder: bool = False  # `values` run from the fastest and least accurate to the safest
    remedy: bool = False  # it changes accuracy but not speed
    seldom_pays: bool = False
    speeds: Mapping[str, int] = field(default_factory=dict)  # values that rank alike run alike

    @property
    def name(self) -> str:
        return self.knob.name

    @property
    def alternatives(self) -> tuple[str, ...]:
        return tuple(value for value in self.values if value != self.start)

    @property
    def choices(self) -> tuple[str, ...]:
        """A trtexec list may omit the default, which is its start all the same."""
        return self.values if self.start in self.values else (self.start, *self.values)


class Space:
    def __init__(
        self, axes: list[Axis], notes: list[str] | None = None, brief: bool = False
    ) -> None:
        """A condition may name only earlier axes. `notes` say which knobs were dropped, and why."""
        self.brief = brief  # only what is likely to pay is worth a build
        self.plain: Route | None = None  # what a user would have built, if not the default route
        self.doubted: tuple[str, ...] = ()  # knobs whose guess may well lose with this model
        self.axes = {axis.name: axis for axis in axes}
        self.notes = notes or []

    def route(self, values: Mapping[str, str]) -> Route:
        """The canonical route. Knobs not in `values` are at their start."""
        settled: dict[str, str] = {}
        for name, axis in self.axes.items():
            applies = all(settled[other] in wanted for other, wanted in axis.when.items())
            settled[name] = values.get(name, axis.start) if applies else axis.knob.default
        return Route({n: v for n, v in settled.items() if v != self.axes[n].knob.default})

    @property
    def baseline(self) -> Route:
        return self.route({})

    @property
    def first_guess(self) -> Route:
        return self.route({name: axis.guess for name, axis in self.axes.items()})

    def values(self, route: Route) -> dict[str, str]:
        """Every knob of the space with its value in `route`."""
        return {name: route.get(name, axis.knob.default) for name, axis in self.axes.items()}

    def change(self, route: Route, changes: Mapping[str, str]) -> Route:
        chosen = {n: v for n, v in self.values(route).items() if v in self.axes[n].values}
        return self.route({**chosen, **changes})

    def active(self, route: Route) -> list[Axis]:
        """The axes whose conditions hold in `route`."""
        values = self.values(route)
        return [
            axis
            for axis in self.axes.values()
            if all(values[other] in wanted for other, wanted in axis.when.items())
        ]

    def step(self, route: Route, changes: Mapping[str, str]) -> Route:
        """Like `change`, but an axis that the changes switch on starts from its guess."""
        guesses = {name: axis.guess for name, axis in self.axes.items()}
        held = {axis.name: route.get(axis.name, axis.knob.default) for axis in self.active(route)}
        return self.route({**guesses, **held, **changes})

    def allows(self, route: Route) -> bool:
        """A named precision or a fixed knob may exclude even the default route."""
        return self.change(route, {}) == route

    def part(self, route: Route, *layers: Layer) -> dict[str, str]:
        return {n: v for n, v in route.items() if self.axes[n].knob.layer in layers}

    def routes(self) -> Iterator[Route]:
        """Every distinct route, the last knob turning fastest."""
        seen = set()
        for values in itertools.product(*(axis.values for axis in self.axes.values())):
            route = self.route(dict(zip(self.axes, values, strict=True)))
            if route not in seen:
                seen.add(route)
                yield route

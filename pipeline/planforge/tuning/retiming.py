"""The finalists and the default, timed again side by side.

The search's own timings picked the finalists, so they flatter them. Only these fresh ones count.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from planforge import progress
from planforge.routes.route import Route
from planforge.runtime.manifest import Serving
from planforge.search.comparison import ROUNDS, interleave
from planforge.tuning.trials.runner import Runner
from planforge.tuning.trials.settings import TimingSettings
from planforge.tuning.trials.workloads import Timings, Workload
from planforge.workers.client import LoadedEngine

_MOST_BYTES = 3 << 30  # larger engines take turns in memory too
_MOST_DEVICE_BYTES = 12 << 30  # with the activations of all their streams
_ROUNDS_PER_LOAD = 4
FEW_ROUNDS, _ROUNDS_ALONE = 8, 2
_ENOUGH_CALLS = 200  # in a round
T = TypeVar("T")


@dataclass(frozen=True)
class Retimed:
    rounds: dict[Route, list[float]]  # within a round, all routes ran the same feeds
    latency_ms: dict[Route, float]
    serving: dict[Route, Serving] = field(default_factory=dict)


def round_seconds(timing: TimingSettings) -> tuple[float, float]:
    """For an engine's warm-up, and for its timing, in each round."""
    return timing.warmup_seconds / 16, timing.seconds / 16


@dataclass(frozen=True)
class RoundPlan:
    """Slow engines get fewer calls in a round, as long calls vary less."""

    workload: Workload
    timing: TimingSettings
    slowest_ms: float
    is_alone: bool = False

    @property
    def rounds(self) -> int:
        """Fewer if even the shortest possible round takes long, but enough to run every feed."""
        count, each = len(self.workload.feeds), len(self.feeds(0))
        least_calls = count if each == count else 1
        if least_calls * self.slowest_ms < 1000 * self.timing.seconds:
            return ROUNDS
        return max(_ROUNDS_ALONE if self.is_alone else FEW_ROUNDS, math.ceil(count / each))

    def feeds(self, turn: int) -> list[int]:
        return self.workload.part(turn, self._long_ms / self.slowest_ms)

    def seconds(self, latency_ms: float) -> tuple[float, float]:
        """A long call is its own warm-up."""
        enough = _ENOUGH_CALLS * latency_ms / 1000
        warm_up, timed = (min(part, enough) for part in round_seconds(self.timing))
        return warm_up * (latency_ms < self._long_ms), timed

    def duration(self, latency_ms: float) -> float:
        """Of one engine's first calls and all its rounds."""
        call, (warm_up, timed) = latency_ms / 1000, self.seconds(latency_ms)
        one = max(warm_up, call) * bool(warm_up) + max(timed, call * len(self.feeds(0)))
        return call * len(self.workload.feeds) + self.rounds * one

    @property
    def _long_ms(self) -> float:
        return self.timing.seconds * 1000 / 4


def retime(runner: Runner, latency_ms: Mapping[Route, float], seed: int) -> Retimed:
    """`latency_ms` is from each route's trial."""
    workload = runner.workload
    plan = RoundPlan(workload, runner.timing, max(latency_ms.values()), len(latency_ms) == 1)

    def start(route: Route, engine: LoadedEngine) -> Callable[[int], Timings]:
        engine.stage(workload.feeds, workload.from_host)
        return lambda turn: engine.measure(plan.feeds(turn), *plan.seconds(latency_ms[route]), 1)

    rounds = in_turns(runner, list(latency_ms), seed, start, rounds=plan.rounds)
    return Retimed(
        {route: list(map(workload.latency, each)) for route, each in rounds.items()},
        {route: workload.latency(list(itertools.chain(*each))) for route, each in rounds.items()},
    )


def in_turns(
    runner: Runner,
    routes: Sequence[Route],
    seed: int,
    start: Callable[[Route, LoadedEngine], Callable[[int], T]],
    device_bytes: int = 0,
    rounds: int = ROUNDS,
    title: str = "timing the finalists",
) -> dict[Route, list[T]]:
    """`start` readies a loaded engine, and returns what times it in a round."""

    def measure(group: Sequence[Route], turns: range) -> dict[Route, list[T]]:
        with contextlib.ExitStack() as stack:
            load, spec = runner.worker.load, runner.engines.spec
            loading = progress.track(group, "loading the finalists", len(group))
            timers = {r: start(r, stack.enter_context(load(spec(r)))) for r in loading}
            if not shown.done:  # or loading would be taken for the pace of the rounds
                shown.start = time.monotonic()

            def one(route: Route, turn: int) -> T:
                timings = timers[route](turn)
                shown.done += 1
                return timings

            return interleave(group, one, seed, turns)

    def alone(route: Route, first: int) -> list[T]:
        return measure([route], range(first, first + _ROUNDS_PER_LOAD))[route]

    size = sum(built.size for route in routes if (built := runner.engines.find(route)))
    fits = size <= _MOST_BYTES and device_bytes <= _MOST_DEVICE_BYTES
    step = progress.step(title, rounds * len(routes))
    with runner.worker.alone_on(runner.engines.template.device), step as shown:
        if fits or len(routes) == 1:
            return measure(routes, range(rounds))
        loads = interleave(routes, alone, seed, range(0, rounds, _ROUNDS_PER_LOAD))
        return {route: list(itertools.chain(*parts)) for route, parts in loads.items()}

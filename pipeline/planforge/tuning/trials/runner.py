"""One trial: build, time and score a route in the worker."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from planforge.accuracy import corner_scores
from planforge.accuracy.gate import Gate
from planforge.backends.protocol import Refused, Unavailable
from planforge.data.sample import Sample
from planforge.io import digests
from planforge.routes.route import Route
from planforge.tuning.serving.goal import Goal
from planforge.tuning.trials.engines import EngineStore
from planforge.tuning.trials.measurement import Failure, Measurement
from planforge.tuning.trials.settings import TimingSettings
from planforge.tuning.trials.workloads import Workload
from planforge.workers.client import ENGINE_FAULTS, LoadedEngine, TimedOut, Worker

_LEAST_CALLS = 8


@dataclass(frozen=True)
class Runner:
    worker: Worker
    engines: EngineStore
    gate: Gate
    batches: Iterable[Sample]
    corners: Mapping[str, Sample]
    workload: Workload
    timing: TimingSettings
    logs: Path
    goal: Goal | None = None  # for samples_per_second

    def measure(
        self, route: Route, too_slow_ms: float, meanwhile: Callable[[], None] = lambda: None
    ) -> Measurement:
        """A route that is slower than `too_slow_ms` at first sight is dropped there.

        `meanwhile` is called once this route's graph is written.
        """
        first = self._measure(route, too_slow_ms, meanwhile)
        if first.failure != "crashed":
            return first
        second = self._measure(route, too_slow_ms, meanwhile)  # a neighbour may have caused it
        return replace(second, seconds=first.seconds + second.seconds)

    def _measure(
        self, route: Route, too_slow_ms: float, meanwhile: Callable[[], None]
    ) -> Measurement:
        start, result = time.monotonic(), Measurement(dict(route), 0.0)
        try:
            if (built := self.engines.find(route)) is None:
                self.engines.variant(route)  # others may use the GPU for now
                built = self.engines.find(route)  # its rewrites may have changed nothing
            meanwhile()
            writing = time.monotonic() - start
            with self.worker.alone_on(self.engines.template.device):
                start = time.monotonic() - writing  # waiting for a turn is not this trial's time
                result = replace(result, crowded=self.is_busy())
                if built is None:
                    built = self.engines.build(route, self.worker)
                    result = replace(result, build_seconds=writing + built.seconds)
                result = replace(
                    result, engine=built.sha256, engine_bytes=built.size, variant=built.variant
                )
                spec = self.engines.spec(route)
                loading = time.monotonic()
                with self.worker.load(self.goal.to_load(spec) if self.goal else spec) as engine:
                    if not self.goal:
                        engine.stage(self.workload.feeds, self.workload.from_host)
                    result = replace(result, load_seconds=time.monotonic() - loading)
                    result = self._examine(
                        engine, result, math.inf if result.crowded else too_slow_ms
                    )
                    result = self._with_corners(engine, result)
                if result.crowded or self.is_busy():
                    result = replace(result, crowded=True)
                    if result.build_seconds:
                        self.engines.mark_crowded(route)
                result = replace(result, crowded=result.crowded or built.crowded)
            self.worker.take_log()
        except Unavailable:
            raise  # no fault of this route
        except ENGINE_FAULTS as error:
            result = replace(result, failure=_failure(error), message=self._keep_log(route, error))
            if isinstance(error, TimedOut):
                result = replace(result, deadline_seconds=self.worker.deadline_s)
        return replace(result, seconds=time.monotonic() - start)

    def is_busy(self) -> bool:
        return self.worker.is_busy(self.engines.template.device)

    def _examine(
        self, engine: LoadedEngine, result: Measurement, too_slow_ms: float
    ) -> Measurement:
        if self.goal:
            return self._examine_serving(engine, result, self.goal)
        workload, everything = self.workload, self.workload.everything()
        passes = -(-_LEAST_CALLS // len(everything))
        timings = engine.measure(everything, self.timing.warmup_seconds, 0, max(passes // 2, 1))
        if workload.latency(timings) > too_slow_ms:
            return replace(result, latency_ms=workload.latency(timings), dropped=True)
        timings += engine.measure(everything, 0, self.timing.seconds, max(passes // 2, 1))
        return replace(
            result,
            latency_ms=workload.latency(timings),
            noise=workload.noise(timings),
            scores=tuple(self.gate.measure(self.batches, engine.run)),
            device_bytes=engine.device_memory(),
        )

    def _examine_serving(
        self, engine: LoadedEngine, result: Measurement, goal: Goal
    ) -> Measurement:
        scores, size = tuple(self.gate.measure(self.batches, engine.run)), engine.device_memory()
        found, noise = goal.find(goal.meter(engine), size)
        latency_ms = self.workload.samples_per_call * 1000 / found.samples_per_second
        return replace(
            result,
            latency_ms=latency_ms,
            noise=noise,
            scores=scores,
            device_bytes=size,
            serving=found,
        )

    def _with_corners(self, engine: LoadedEngine, result: Measurement) -> Measurement:
        """Last, so that their shapes take no memory and no CUDA graph from what is measured."""
        if result.dropped:
            return result
        found = corner_scores.measure(self.gate, result.scores, self.corners, engine.run)
        return replace(result, corner_scores=found)

    def _keep_log(self, route: Route, error: Exception) -> str:
        self.logs.mkdir(parents=True, exist_ok=True)
        text = f"{route!r}\n{error}\n\n{self.worker.take_log()}"
        (self.logs / f"{digests.of_value(route)[:16]}.log").write_text(text, encoding="utf-8")
        if isinstance(error, TimedOut):
            return f"{error} Raise tune.deadline_seconds if that is to be expected."
        return str(error)


def _failure(error: Exception) -> Failure:
    if isinstance(error, Refused):
        return "refused"
    return "timed_out" if isinstance(error, TimedOut) else "crashed"

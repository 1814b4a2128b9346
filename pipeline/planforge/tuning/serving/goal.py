"""What `samples_per_second` asks of an engine, and measuring a loaded one against it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from planforge.backends.protocol import MAX_CUDA_GRAPHS, EngineSpec
from planforge.runtime.manifest import Serving, ServingPoint
from planforge.tuning.serving import points
from planforge.tuning.serving.batch_sizes import Batcher, rows, steps
from planforge.tuning.settings import TuneSettings
from planforge.tuning.trials.settings import TimingSettings
from planforge.workers.client import LoadedEngine
from planforge.workers.overlapping_calls import Traffic

MOST_FEEDS = 8  # each may take a CUDA graph on every stream
_MOST_STREAMS = 8
CALLS_A_STREAM = 3
_CALLS_FOR_P99 = 100
_PARTS = 4


@dataclass
class Meter:
    """Times a loaded engine at any batch size and number of streams."""

    engine: LoadedEngine
    batcher: Batcher
    inputs: str
    most_feeds: int = MOST_FEEDS
    _rows: dict[int, float] = field(default_factory=dict)  # in a call, of the sizes that were sent

    def traffic(
        self, batch: int, streams: int, warmup_s: float, seconds: float, calls: int = 0
    ) -> Traffic:
        if batch not in self._rows:
            feeds = self.batcher.feeds(batch, self.most_feeds)
            self.engine.keep_feeds(batch, feeds, self.inputs == "host")
            self._rows[batch] = statistics.fmean(map(rows, feeds))
        calls = max(calls, CALLS_A_STREAM * streams)
        return self.engine.measure_streams(batch, streams, warmup_s, seconds, calls)

    def point(self, batch: int, streams: int, parts: Sequence[Traffic]) -> ServingPoint:
        times = [ms for part in parts for ms in part.call_ms]
        rate = len(times) * self._rows[batch] / sum(part.seconds for part in parts)
        return ServingPoint(batch, streams, rate, float(np.quantile(times, 0.99, method="nearest")))


@dataclass(frozen=True)
class Goal:
    batcher: Batcher
    sizes: Sequence[int]
    inputs: str
    limit_ms: float | None
    memory_mb: float | None
    timing: TimingSettings

    @staticmethod
    def of(settings: TuneSettings, batcher: Batcher) -> "Goal | None":
        if not settings.objective.is_serving:
            return None
        limits = settings.limits.p99_ms, settings.limits.device_memory_mb
        return Goal(batcher, batcher.sizes(), settings.objective.inputs, *limits, settings.timing)

    def meter(self, engine: LoadedEngine) -> Meter:
        return Meter(engine, self.batcher, self.inputs, min(self.timing.batches, MOST_FEEDS))

    def to_load(self, spec: EngineSpec) -> EngineSpec:
        """The sizes that are timed first must not take all the CUDA graphs."""
        return replace(spec, max_cuda_graphs=MAX_CUDA_GRAPHS + MOST_FEEDS * len(self.sizes))

    def streams(self, device_bytes: int) -> list[int]:
        """The numbers of them that the limit on memory leaves an engine of this size."""
        room = self.memory_mb * 2**20 / max(device_bytes, 1) if self.memory_mb else _MOST_STREAMS
        return steps(int(min(max(room, 1), _MOST_STREAMS)))

    def find(self, meter: Meter, device_bytes: int) -> tuple[Serving, float]:
        """The engine's best point, and the relative spread between repeats of its timing."""
        timing, streams = self.timing, self.streams(device_bytes)

        def timed(batch: int, count: int, parts: int, share: float) -> list[Traffic]:
            seconds = share * timing.warmup_seconds / 2, share * timing.seconds
            found = [meter.traffic(batch, count, *seconds) for _ in range(parts)]
            times = [ms for part in found for ms in part.call_ms]
            # Among a few calls, one stall would be the p99.
            in_doubt = self.limit_ms and statistics.median(times) <= self.limit_ms < max(times)
            if in_doubt and len(times) < _CALLS_FOR_P99:
                found.append(meter.traffic(batch, count, 0, 0, _CALLS_FOR_P99 - len(times)))
            return found

        def glimpse(batch: int, count: int) -> ServingPoint:
            return meter.point(batch, count, timed(batch, count, 1, 1 / 8))

        tried, confirmed = points.explore(glimpse, self.sizes, streams, self.limit_ms), set()
        found = Serving(0, 0, 0, 0, self.inputs, self.limit_ms, tried)
        while True:  # the best of many glimpses was a lucky one
            where = points.best(found.points, self.limit_ms).where
            parts = timed(*where, _PARTS, 1 / _PARTS)
            found = found.at(meter.point(*where, parts))
            if points.is_within(found, self.limit_ms) or where in confirmed:
                rates = [meter.point(*where, [part]).samples_per_second for part in parts]
                return found, statistics.stdev(rates) / statistics.fmean(rates)
            confirmed.add(where)

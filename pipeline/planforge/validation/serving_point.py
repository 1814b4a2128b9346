"""The batch size and streams that ship: within the p99 limit, and right when calls overlap."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from planforge import progress
from planforge.accuracy import row_leaks
from planforge.accuracy.gate import Gate
from planforge.backends.protocol import EngineSpec
from planforge.data.batches import batching
from planforge.data.sample import Sample
from planforge.errors import PlanforgeError
from planforge.graph.reference import Reference
from planforge.runtime.manifest import Estimate, GateResult, Serving
from planforge.tuning.serving import points
from planforge.tuning.serving.batch_sizes import Batcher
from planforge.tuning.serving.goal import Meter
from planforge.tuning.trials.results import Finalist
from planforge.validation.leaking_rows import judge_rows
from planforge.workers.client import LoadedEngine, Worker

_TIMED_CALLS = 300
_WARMUP_CALLS = 10
_MOST_POINTS = 6
_OVERLAPPING_CALLS = 24  # on each stream
_DISTINCT_BATCHES = 3


class TooSlow(PlanforgeError):
    pass


@dataclass(frozen=True)
class ServingCheck:
    batcher: Batcher  # of the acceptance set
    reference: Reference
    corner_rows: int  # the batch size at which rows are checked for leaks in any case
    note: Callable[[str], None]

    def within_limit(self, finalist: Finalist, worker: Worker, spec: EngineSpec) -> Finalist:
        """At its own point or, if that misses the limit now, at the next best that keeps it."""
        tuned = serving = finalist.serving
        if tuned is None or serving is None or (limit := tuned.p99_limit_ms) is None:
            return finalist
        for attempt in range(_MOST_POINTS):
            with worker.load(spec) as engine, progress.step(f"timing {serving.place}"):
                meter, place = Meter(engine, self.batcher, tuned.inputs), serving.where
                meter.traffic(*place, 0, 0, _WARMUP_CALLS)
                point = meter.point(*place, [meter.traffic(*place, 0, 0, _TIMED_CALLS)])
            if point.p99_ms <= limit:
                # The rate that was timed beside the other routes' stands, if there is one.
                kept = point if attempt else replace(serving, p99_ms=point.p99_ms)
                return _moved(finalist, tuned, serving.at(kept))
            miss = (
                f"its p99 at {point.place} is {point.p99_ms:.4g} ms, and tune.limits.p99_ms is "
                f"{limit:g}"
            )
            # What made this point slower than it was will slow the others too.
            lower = limit * min(serving.p99_ms / point.p99_ms, 1)
            serving = serving.at(point)
            following = points.best(serving.points, lower)
            if not points.is_within(following, limit):
                break
            self.note(f"{miss}, so {following.place} is tried")
            serving = serving.at(following)
        raise TooSlow(miss)

    def judge(
        self,
        serving: Serving,
        engine: LoadedEngine,
        spec: EngineSpec,
        gates: tuple[Gate, Gate],
        precision: str,
    ) -> list[GateResult]:
        """`gates` are the acceptance set's, and the one that holds each sample near its error."""
        whole, each = gates
        on = f"batch {serving.batch}"
        shown = progress.track(self._batches(serving.batch), f"validating at {on}")
        results = whole.judge(whole.measure(shown, engine.run), on, precision)
        # Each starts at another sample, so that calls which get mixed up cannot agree.
        few = [next(self._batches(serving.batch, skip)) for skip in range(_DISTINCT_BATCHES)]
        results += each.judge(each.measure(few, engine.run), f"{on}, each row")
        if not all(result.passed for result in results):
            return results
        if serving.batch != self.corner_rows:
            results += judge_rows({on: few[0]}, whole.layout, engine, self.reference, spec)
        return results + (_overlap(serving, few, engine, each) if serving.streams > 1 else [])

    def _batches(self, size: int, skip: int = 0) -> Iterator[Sample]:
        return (batching.with_expected(b, self.reference) for b in self.batcher.batches(size, skip))


def _overlap(
    serving: Serving, batches: Sequence[Sample], engine: LoadedEngine, gate: Gate
) -> list[GateResult]:
    """The worst of many overlapping calls, against FP32 and against the same call made alone."""
    calls = _OVERLAPPING_CALLS * serving.streams
    feeds = [batch.feed for batch in batches]
    alone, overlapping = engine.overlap(feeds, serving.streams, calls, serving.inputs == "host")
    again, outputs = list(map(engine.run, feeds)), iter(overlapping)
    results = gate.judge(gate.measure(batches, lambda _: next(outputs)), serving.place)
    runs = zip(batches, alone, again, overlapping, strict=True)
    return results + row_leaks.judge_overlap(runs, gate.layout, serving.place)


def _moved(finalist: Finalist, tuned: Serving, serving: Serving) -> Finalist:
    share = serving.samples_per_second / tuned.samples_per_second

    def scaled(gain: Estimate) -> Estimate:
        return Estimate(gain.value * share, gain.low * share, gain.high * share)

    return replace(
        finalist,
        serving=serving,
        latency_ms=finalist.latency_ms / share,
        speedup=finalist.speedup and scaled(finalist.speedup),
        plain=finalist.plain and replace(finalist.plain, speedup=scaled(finalist.plain.speedup)),
    )

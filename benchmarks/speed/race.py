"""A release and its rivals on the same samples."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from planforge.backends.protocol import EngineSpec
from planforge.data.batches import batching
from planforge.data.sample import Sample
from planforge.data.sets.sample_set import SampleSet
from planforge.io.frames import Arrays
from planforge.project.workspace import Workspace
from planforge.search.comparison import interleave
from planforge.tuning.trials import workloads
from planforge.tuning.trials.settings import ObjectiveSettings
from planforge.workers.client import Worker

_SECONDS, _WARMUP_SECONDS, _BATCHES = 0.1, 0.02, 16
Timer = Callable[[Sequence[int]], workloads.Timings]  # times the staged feeds at these positions


@dataclass(frozen=True)
class Contender:
    run: Callable[[Arrays], Arrays]
    stage: Callable[[Sequence[Arrays]], Timer]


def in_this_process(
    run: Callable[[Arrays], Arrays], stage_one: Callable[[Arrays], Callable[[], object]]
) -> Contender:
    """`stage_one` puts a feed on the device, and gives a call that runs it and waits."""

    def stage(feeds: Sequence[Arrays]) -> Timer:
        calls = [stage_one(feed) for feed in feeds]
        for call in calls * 4:  # torch.compile records its graphs on the later calls
            call()

        def passes(positions: Sequence[int], seconds: float) -> Iterator[tuple[int, float]]:
            end = time.perf_counter() + seconds
            while time.perf_counter() < end:
                for position in positions:
                    start = time.perf_counter()
                    calls[position]()
                    yield position, (time.perf_counter() - start) * 1000

        def timer(positions: Sequence[int]) -> workloads.Timings:
            list(passes(positions, _WARMUP_SECONDS))
            return list(passes(positions, _SECONDS))

        return timer

    return Contender(run, stage)


@dataclass(frozen=True)
class Race:
    workspace: Workspace
    spec: EngineSpec  # the release's
    worker: Worker
    scratch: Path  # where this workload's baselines are kept
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def in_worker(self, folder: Path, knobs: dict[str, str]) -> Contender:
        spec = replace(self.spec, folder=str(folder), knobs=knobs)
        engine = self.stack.enter_context(self.worker.load(spec))

        def stage(feeds: Sequence[Arrays]) -> Timer:
            engine.stage(feeds)
            return lambda positions: engine.measure(positions, _WARMUP_SECONDS, _SECONDS, 1)

        return Contender(engine.run, stage)

    def _set(self, name: str) -> SampleSet:
        return self.workspace.sample_set("main", name)

    def _samples(self, *sets: str) -> Iterator[Sample]:
        return itertools.chain(*(self._set(name).samples for name in sets))

    def batches(self, *sets: str) -> Iterator[Sample]:
        layout = self._set("selection").facts().layout
        return batching.batches(self._samples(*sets), self.spec.profiles, layout)

    def accuracy(self, contender: Contender | None) -> float | None:
        """Top-1 on all samples not used for calibration. Without a contender, the reference's."""
        output, hits, sets = self.spec.signature.outputs[0].name, [], ("selection", "acceptance")
        if output not in self._set("selection").facts().class_outputs:
            return None
        for batch in self.batches(*sets) if contender else self._samples(*sets):
            scores = (contender.run(batch.feed) if contender else batch.expected)[output]
            hits += [row.label == s.argmax() for row, s in zip(batch.rows, scores, strict=False)]
        return statistics.fmean(hits)

    def workload(self) -> workloads.Workload:
        """Of the acceptance set, which the search did not time."""
        spec, held_out = self.spec, self._set("acceptance")
        layout, objective = held_out.facts().layout, ObjectiveSettings()
        return workloads.workload(
            held_out.samples, spec.signature, spec.profiles, layout, objective, _BATCHES
        )

    def rounds(self, contenders: Mapping[str, Contender]) -> dict[str, list[float]]:
        """In each round all run the same feeds, in a new order."""
        workload = self.workload()
        timers = {name: one.stage(workload.feeds) for name, one in contenders.items()}
        return interleave(
            list(timers), lambda name, turn: workload.latency(timers[name](workload.part(turn)))
        )

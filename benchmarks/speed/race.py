"""A release and its rivals on the same samples."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from planforge.accuracy.gate import Gate
from planforge.accuracy.tasks.registry import TASKS
from planforge.backends.protocol import EngineSpec
from planforge.data.batches import batching
from planforge.data.sample import Sample
from planforge.data.sets.sample_set import SampleSet
from planforge.graph.reference import Reference
from planforge.io.frames import Arrays
from planforge.project.slices import ValidateSlice, read_slice
from planforge.project.workspace import Workspace
from planforge.runtime.engine import engine_spec
from planforge.runtime.manifest import GateResult
from planforge.runtime.verify import verify
from planforge.search.comparison import interleave
from planforge.tuning.trials import workloads
from planforge.tuning.trials.settings import ObjectiveSettings
from planforge.workers import spinning_threads
from planforge.workers.client import Worker

_SECONDS, _WARMUP_SECONDS, _BATCHES = 0.05, 0.02, 16
_SLOW_MS = 30  # from here on, a round has one batch
_Key = TypeVar("_Key")
Timer = Callable[[Sequence[int]], workloads.Timings]  # times the staged feeds at these positions


@dataclass(frozen=True)
class Contender:
    run: Callable[[Arrays], Arrays]
    stage: Callable[[Sequence[Arrays]], Timer]


Rivals = dict[str, list[Contender]]  # of each one's builds, the fastest counts


def in_this_process(
    run: Callable[[Arrays], Arrays], stage_one: Callable[[Arrays], Callable[[], object]]
) -> Contender:
    """`stage_one` puts a feed on the device, and gives a call that runs it and waits."""

    def stage(feeds: Sequence[Arrays]) -> Timer:
        calls = [stage_one(feed) for feed in feeds]

        def passes(positions: Sequence[int], seconds: float) -> Iterator[tuple[int, float]]:
            end = time.perf_counter() + seconds
            while time.perf_counter() < end:
                for position in positions:
                    start = time.perf_counter()
                    calls[position]()
                    yield position, (time.perf_counter() - start) * 1000

        @spinning_threads.waited_out()
        def timer(positions: Sequence[int]) -> workloads.Timings:
            list(passes(positions, _WARMUP_SECONDS))
            return list(passes(positions, _SECONDS))

        return timer

    return Contender(run, stage)


@dataclass(frozen=True)
class Race:
    workload: str
    model: Path  # the user's ONNX file, which every baseline starts from
    workspace: Workspace
    spec: EngineSpec  # the release's
    worker: Worker
    scratch: Path  # where this workload's baselines are kept
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def release(self, folder: Path) -> Contender:
        return self._loaded(engine_spec(verify(folder), folder, 0))

    def in_worker(self, folder: Path, knobs: dict[str, str]) -> Contender:
        return self._loaded(replace(self.spec, folder=str(folder), knobs=knobs))

    def _loaded(self, spec: EngineSpec) -> Contender:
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
        return batching.batches(self._samples(*sets), self.spec.profiles, layout, full=True)

    def accuracy(self, contender: Contender | None) -> float | None:
        """Top-1 on all samples not used for calibration. Without a contender, the reference's."""
        output, hits, sets = self.spec.signature.outputs[0].name, [], ("selection", "acceptance")
        if output not in self._set("selection").facts().class_outputs:
            return None
        for batch in self.batches(*sets) if contender else self._samples(*sets):
            scores = (contender.run(batch.feed) if contender else batch.expected)[output]
            hits += [row.label == s.argmax() for row, s in zip(batch.rows, scores, strict=False)]
        return statistics.fmean(hits)

    def agreement(self, contender: Contender) -> GateResult:
        """The default gate's check of the task, on the acceptance set."""
        settings = read_slice(ValidateSlice, self.workspace.slice("validate", "main")).gate
        gate = Gate.of(settings, self.spec.signature, self._set("acceptance").facts().layout)
        reference = Reference(self.workspace.export("main").runnable)
        batches = (batching.with_expected(b, reference) for b in self.batches("acceptance"))
        found = gate.judge(gate.measure(batches, contender.run), "acceptance")
        return next((result for result in found if result.check in TASKS), found[0])

    def rounds(self, contenders: Mapping[_Key, Contender]) -> dict[_Key, list[float]]:
        """In each round all run the same batches, in a new order. The search timed other ones."""
        spec, held_out = self.spec, self._set("acceptance")
        layout, objective = held_out.facts().layout, ObjectiveSettings()
        may_pack = spec.packing is not None
        workload = workloads.workload(
            held_out.samples, spec.signature, spec.profiles, layout, objective, _BATCHES, may_pack
        )
        timers = {key: one.stage(workload.feeds) for key, one in contenders.items()}
        is_slow = verify(Path(spec.folder)).latency_ms.tuned > _SLOW_MS
        for timer in () if is_slow else timers.values():
            timer(workload.everything())  # each shape's CUDA graph is recorded

        def latency(key: _Key, turn: int) -> float:
            positions = [turn % len(workload.feeds)] if is_slow else workload.part(turn)
            return workload.latency(timers[key](positions))

        return interleave(list(timers), latency)

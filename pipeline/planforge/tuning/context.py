"""What every way of tuning starts from: the graph writer, the gate, the batches and a worker."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from planforge import progress
from planforge.accuracy import corner_scores
from planforge.accuracy.gate import Gate
from planforge.accuracy.settings import GateSettings
from planforge.backends.protocol import EngineSpec
from planforge.data.batches import batching
from planforge.data.batches.corners import corners
from planforge.data.sample import Sample
from planforge.data.sets.sample_file import SampleFile
from planforge.data.sets.sample_set import SampleSet
from planforge.graph.metadata import Export
from planforge.graph.reference import Reference
from planforge.io import digests
from planforge.locating import Locate
from planforge.precision.apply import Rewriter
from planforge.precision.calibration.calibrate import Calibration
from planforge.precision.sensitivity.ladder import Ladder
from planforge.routes.space import Space
from planforge.shapes.profile import fixed_dims
from planforge.shapes.settings import resolve_profiles
from planforge.tuning import packing_offer, search_cache, worker_pool
from planforge.tuning.clock import Clock
from planforge.tuning.loop import Loop, Progress
from planforge.tuning.serving.batch_sizes import Batcher
from planforge.tuning.serving.goal import Goal
from planforge.tuning.serving.narrowing_offer import offer_narrowing
from planforge.tuning.settings import TuneSettings
from planforge.tuning.target import Target, TargetFolder
from planforge.tuning.trials import workloads
from planforge.tuning.trials.engines import EngineStore
from planforge.tuning.trials.journal import Journal
from planforge.tuning.trials.results import write_trials
from planforge.tuning.trials.runner import Runner
from planforge.tuning.trials.workloads import Workload
from planforge.variants.content import VariantContent
from planforge.variants.writer import VariantWriter
from planforge.workers.client import Worker

_FIRST_BUILD_SECONDS = 60  # the benchmarks' models take 30 to 80 s


@dataclass(frozen=True)
class Job:
    """The tune stage's inputs."""

    target: Target
    settings: TuneSettings
    gate: GateSettings
    code: str  # a fingerprint of planforge, and of the user's plugins and metrics
    export: Export
    calibration: SampleSet
    selection: SampleSet
    folder: TargetFolder
    cache: Path
    locate: Locate
    progress: Progress
    clock: Clock


@dataclass(frozen=True)
class Context:
    job: Job
    workers: dict[int, Worker]
    work: Path  # shared by all runs whose measurements would be the same
    template: EngineSpec
    gate: Gate
    writer: VariantWriter
    ladders: dict[str, Ladder]  # the writer's, which a search adds to
    batches: SampleFile
    corners: dict[str, Sample]
    workload: Workload
    provenance: dict[str, object]
    notes: tuple[str, ...] = ()  # for the summary
    goal: Goal | None = None
    first_trial_seconds: float = 0  # an estimate

    def engines(self, space: Space) -> EngineStore:
        caches = self.job.cache / "timing" / digests.of_value(self.job.target.host.info.platform)
        options, content = self.job.target.graph_options, VariantContent(self.writer)
        return EngineStore(self.work, space, self.template, self.writer, caches, options, content)

    @contextlib.contextmanager
    def loop(self, engines: EngineStore) -> Iterator[Loop]:
        """Its journal lies in the engines' folder. The trial log is written however it ends."""
        job, workload = self.job, self.workload
        host, settings = job.target.host, job.settings

        def runner(worker: Worker) -> Runner:
            checks, logs = (self.gate, self.batches, self.corners), self.work / "logs"
            return Runner(worker, engines, *checks, workload, settings.timing, logs, self.goal)

        note = job.progress.note
        with worker_pool.assemble(host, self.workers, settings, runner, note) as executor:
            journal, compiles = (
                Journal(engines.folder / search_cache.JOURNAL),
                host.info.dialect.compiles,
            )
            loop = Loop(
                engines,
                self.gate,
                executor,
                journal,
                settings,
                job.progress,
                job.clock,
                compiles,
                engines.space,
                self.first_trial_seconds,
            )
            try:
                yield loop
            finally:
                write_trials(job.folder.trials, loop.trials.values())


@contextlib.contextmanager
def set_up(job: Job, workers: dict[int, Worker]) -> Iterator[Context]:
    target, model, data = job.target, job.export.facts(), job.selection.facts()
    host, profiles = target.host, resolve_profiles(target.profiles, model.signature)
    plugins = tuple(str(job.locate(path).resolve()) for path in target.plugins)
    template = EngineSpec("", model.signature, profiles, target.options, host.device, plugins)
    gate = Gate.of(job.gate, model.signature, data.layout, data.class_outputs)
    calibration = Calibration.read(job.folder.calibration)
    rewriter = Rewriter(calibration.statistics, host.info.dialect, target.precision.pin)
    at_risk = target.options.get("refittable") == "on" and "attention" in model.traits
    writer = VariantWriter(
        job.export,
        rewriter,
        calibration.ladders,
        fixed_dims(profiles, model.signature),
        plain_gemms=at_risk and not host.info.dialect.refits_transposed,
    )
    provenance: dict[str, object] = {
        "model": {"sha256": model.sha256, "source": model.source},
        "selection": {"sha256": data.sha256, "samples": data.samples},
        "calibration": calibration.summary(job.folder.calibration),
    }
    # Everything that a measurement depends on, other than its route and its graph variant.
    inputs = [model.sha256, data, profiles, template.knobs, rewriter.pinned, host.info, job.code]
    inputs += [gate.measured, job.settings.timing, replace(job.settings.objective, inputs="device")]
    with search_cache.search_folder(job.cache, digests.of_value(inputs), job.progress.note) as work:
        batches = SampleFile(work / "batches.bin")
        try:
            with progress.step("computing the reference outputs"):
                small_corners, fp32_seconds = _write_batches(job, template, batches)
            workload = workloads.workload(
                job.selection.samples,
                template.signature,
                template.profiles,
                gate.layout,
                job.settings.objective,
                job.settings.timing.batches,
                may_pack=target.interface == "loader",
            )
            ladders = calibration.ladders
            target, notes = offer_narrowing(target, model.signature, workload)
            offer = packing_offer.offer(
                target,
                job.export,
                gate.layout,
                profiles,
                workload,
                job.settings.rebuilds,
                work / "packing.json",
            )
            yield Context(
                replace(job, target=offer.target),
                workers,
                work,
                replace(template, packing=offer.study.packing if offer.study else None),
                gate,
                replace(writer, packing=offer.study),
                ladders,
                batches,
                small_corners,
                workload,
                provenance,
                (*offer.notes, *notes),
                Goal.of(job.settings, Batcher(job.selection.samples, profiles, gate.layout)),
                _first_trial_seconds(job, fp32_seconds),
            )
        finally:
            batches.path.unlink(missing_ok=True)


def _first_trial_seconds(job: Job, fp32_seconds: float) -> float:
    dialect, timing = job.target.host.info.dialect, job.settings.timing
    if dialect.compiles:
        return _FIRST_BUILD_SECONDS
    # Loading and timing a slow model take about as long again as checking it.
    return timing.warmup_seconds + timing.seconds + 2 * fp32_seconds * (not dialect.on_gpu)


def _write_batches(
    job: Job, template: EngineSpec, file: SampleFile
) -> tuple[dict[str, Sample], float]:
    """Gives the small corners, and the CPU's time for the samples.

    All corners are made, to see before any build that the profiles fit.
    """
    samples, data = job.selection.samples, job.selection.facts()
    reference = Reference(job.export.runnable)
    fitted = batching.batches(samples, template.profiles, data.layout)
    shown = progress.track(fitted, "batching the samples", data.samples, lambda b: len(b.rows))
    file.write(batching.with_expected(batch, reference) for batch in shown)
    derived = corners(samples, template.profiles, data.layout, reference)
    size = sum(map(corner_scores.size_of, samples))
    return corner_scores.small(derived, size), reference.seconds_for(size) or 0

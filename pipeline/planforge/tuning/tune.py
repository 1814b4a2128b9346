"""The tune stage: from an exported graph to a ranked shortlist of engines."""

from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from planforge import digests
from planforge.accuracy.gate import Gate
from planforge.accuracy.settings import GateSettings
from planforge.backends import hardware
from planforge.backends.protocol import EngineSpec
from planforge.backends.worker import Worker
from planforge.data import batching
from planforge.data.corners import corners
from planforge.data.sets import SampleSet
from planforge.data.store import SampleFile
from planforge.errors import PlanforgeError
from planforge.graph.facts import Export
from planforge.graph.reference import Reference
from planforge.locating import Locate
from planforge.precision.calibration import Calibration
from planforge.precision.rewriting import Rewriter
from planforge.precision.variants import VariantWriter
from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search import strategies
from planforge.shapes.profile import fixed_dims
from planforge.shapes.settings import resolve_profiles
from planforge.trials import timing
from planforge.trials.engines import EngineStore
from planforge.trials.journal import Journal
from planforge.trials.results import Shortlist, read_trials, write_trials
from planforge.trials.runner import Runner
from planforge.tuning import advice, screening, shortlist
from planforge.tuning.loop import DEFAULT, Loop, Progress
from planforge.tuning.settings import TuneSettings
from planforge.tuning.target import Target, TargetFolder


@dataclass(frozen=True)
class Tuning:
    target: Target
    settings: TuneSettings
    gate: GateSettings
    code: str  # a fingerprint of planforge, and of the user's plugins and metrics
    export: Export
    selection: SampleSet
    folder: TargetFolder
    cache: Path
    locate: Locate
    progress: Progress

    def run(self) -> Shortlist:
        host, model, data = self.target.host, self.export.facts(), self.selection.facts()
        profiles = resolve_profiles(self.target.profiles, model.signature)
        plugins = tuple(str(self.locate(path).resolve()) for path in self.target.plugins)
        template = EngineSpec(
            "", model.signature, profiles, self.target.options, host.device, plugins
        )
        gate = Gate.of(self.gate, model.signature, data.layout, data.class_outputs)
        calibration = Calibration.read(self.folder.calibration)
        rewriter = Rewriter(calibration.statistics, host.info.dialect, self.target.precision.pin)
        writer = VariantWriter(
            self.export, rewriter, calibration.ladders, fixed_dims(profiles, model.signature)
        )
        provenance: dict[str, object] = {
            "model": {"sha256": model.sha256, "source": model.source},
            "selection": {"sha256": data.sha256, "samples": data.samples},
            "calibration": calibration.summary(self.folder.calibration),
        }
        # Everything that a measurement depends on, other than its route.
        context = [provenance, profiles, template.knobs, rewriter.pinned, host.info, self.code]
        context += [gate.measured, self.settings.timing, self.settings.objective]
        work = self.cache / "searches" / digests.of_value(context)
        work.mkdir(parents=True, exist_ok=True)
        with FileLock(work / "lock"):
            batches = SampleFile(work / "batches.bin")
            try:
                self._write_batches(template, batches)
                return self._search(work, template, gate, writer, batches, provenance)
            finally:
                batches.path.unlink(missing_ok=True)

    def _search(
        self,
        work: Path,
        template: EngineSpec,
        gate: Gate,
        writer: VariantWriter,
        batches: SampleFile,
        provenance: dict[str, object],
    ) -> Shortlist:
        host, settings = self.target.host, self.settings
        workload = timing.workload(
            self.selection.samples,
            template.signature,
            template.profiles,
            gate.layout,
            settings.objective,
            settings.timing.batches,
        )
        space = self._space(writer, gate, batches)
        timing_caches = self.cache / "timing" / digests.of_value(host.info.platform)
        engines = EngineStore(work, space, template, writer, timing_caches)
        search = strategies.start(
            settings.search, space, settings.seed, settings.budget.trials, self._warm_start()
        )
        self._warn_if_shared(ours=0)
        with Worker(host.info.platform.name, host.python, settings.deadline_seconds) as worker:
            runner = Runner(
                worker, engines, gate, batches, workload, settings.timing, work / "logs"
            )
            journal = Journal(work / "journal.jsonl")
            loop = Loop(space, runner, journal, settings, self.progress, host.info.dialect.compiles)
            try:
                loop.run(search)
                finalists = shortlist.built_finalists(loop)
            finally:
                write_trials(self.folder.trials, loop.trials.values())
            if not finalists:
                raise PlanforgeError(advice.why_nothing_passed(loop, writer.ladders))
            self._warn_if_shared(ours=1)
            result = shortlist.write_shortlist(
                loop, finalists, self.target, self.folder, provenance
            )
        engines.keep_only([DEFAULT, *finalists], graphs=())
        return result

    def _write_batches(self, template: EngineSpec, file: SampleFile) -> None:
        """Also finds out, before any build, whether the profiles fit the model and the samples."""
        samples, layout = self.selection.samples, self.selection.facts().layout
        reference = Reference(self.export.runnable)
        fitted = batching.batches(samples, template.profiles, layout)
        file.write(batching.with_expected(batch, reference) for batch in fitted)
        for _ in corners(samples, template.profiles, layout, reference):
            pass

    def _space(self, writer: VariantWriter, gate: Gate, batches: SampleFile) -> Space:
        traits = (*self.export.facts().traits, *["fixed_dims"] * bool(writer.fixed_dims))
        ladders, first_rungs = dict(writer.ladders), {}
        precisions = self.target.resolve_space(traits, ladders).axes["precision"].values
        for precision in precisions if self.target.host.info.dialect.compiles else ():
            if precision not in ladders:
                continue
            rung = screening.first_passing_rung(writer, precision, gate, batches)
            first_rungs[precision] = len(ladders[precision].rungs) - 1 if rung is None else rung
            if (
                rung is None
                and precision != "fp16"
                and len(precisions) > 1
                and precision != precisions[0]
            ):
                del ladders[precision]
                self.progress.note(f"{precision} is not built: in simulation no rung passes")
            elif rung is not None:
                self.progress.note(f"{precision}: rung {rung} is the first to pass in simulation")
        space = self.target.resolve_space(traits, ladders, first_rungs)
        for note in space.notes:
            self.progress.note(note)
        return space

    def _warm_start(self) -> list[Route]:
        logs = [self.locate(path) for path in self.settings.local_files().values()]
        passed = [trial for log in logs for trial in read_trials(log) if trial.status == "passed"]
        return [Route(trial.route) for trial in sorted(passed, key=lambda t: t.latency_ms or 0)]

    def _warn_if_shared(self, ours: int) -> None:
        host = self.target.host
        if (
            host.info.platform.compute_capability
            and (n := hardware.gpu_processes(host.device)) > ours
        ):
            self.progress.note(
                f"warning: {n - ours} other process(es) are using GPU {host.device}, so timings "
                "may be off and a slower route may win"
            )

"""The tune stage: from an exported graph to a ranked shortlist of engines."""

import shutil
import statistics
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from planforge import digests, folders, records
from planforge.accuracy.gate import Gate
from planforge.accuracy.settings import GateSettings
from planforge.accuracy.verdicts import closest_miss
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
from planforge.precision.statistics import Statistics
from planforge.precision.variants import VariantWriter
from planforge.routes.route import Route
from planforge.search import greedy
from planforge.search.comparison import speedup
from planforge.shapes.settings import resolve_profiles
from planforge.trials import timing
from planforge.trials.engines import EngineStore
from planforge.trials.journal import Journal
from planforge.trials.results import Finalist, Shortlist, write_trials
from planforge.trials.runner import Runner
from planforge.tuning import playoff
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
        space = self.target.resolve_space(model.traits)
        template = EngineSpec(
            "",
            model.signature,
            resolve_profiles(self.target.profiles, model.signature),
            self.target.options,
            host.device,
            tuple(str(self.locate(path).resolve()) for path in self.target.plugins),
        )
        gate = Gate.of(self.gate, model.signature, data.layout, data.class_outputs)
        for note in space.notes:
            self.progress.note(note)
        provenance = {
            "model": {"sha256": model.sha256, "source": model.source},
            "selection": {"sha256": data.sha256, "samples": data.samples},
            "calibration": {"sha256": digests.of_folder(self.folder.calibration)},
        }
        # Everything that a measurement depends on, other than its route.
        context = [provenance, template.profiles, template.knobs, host.info, self.code]
        work = (
            self.cache
            / "searches"
            / digests.of_value([context, gate.measured, self.settings.timing])
        )
        work.mkdir(parents=True, exist_ok=True)
        writer = VariantWriter(
            self.export, Statistics.read(self.folder.calibration), host.info.dialect
        )
        timing_caches = self.cache / "timing" / digests.of_value(host.info.platform)
        engines = EngineStore(work, space, template, writer, timing_caches)
        worker = Worker(host.info.platform.name, host.python, self.settings.deadline_seconds)
        with FileLock(work / "lock"), worker:
            batches = self._write_batches(template, SampleFile(work / "batches.bin"))
            samples, rules = self.selection.samples, self.settings.timing
            workload = timing.workload(samples, template.profiles, data.layout, rules)
            runner = Runner(worker, engines, gate, batches, workload, rules, work / "logs")
            loop = Loop(
                space, runner, Journal(work / "journal.jsonl"), self.settings, self.progress
            )
            try:
                loop.run(greedy.search(space))
                finalists = _built_finalists(loop)
            finally:
                write_trials(self.folder.trials, loop.trials.values())
                batches.path.unlink()
            shortlist = self._shortlist(loop, finalists, provenance)
            engines.keep_only([DEFAULT, *finalists], graphs=())
        return shortlist

    def _write_batches(self, template: EngineSpec, file: SampleFile) -> SampleFile:
        """Also finds out, before any build, whether the profiles fit the model and the samples."""
        samples, layout = self.selection.samples, self.selection.facts().layout
        reference = Reference(self.export.runnable)
        fitted = batching.batches(samples, template.profiles, layout)
        file.write(batching.with_expected(batch, reference) for batch in fitted)
        for _ in corners(samples, template.profiles, layout, reference):
            pass
        return file

    def _shortlist(self, loop: Loop, finalists: list[Route], provenance: object) -> Shortlist:
        engines, has_default = loop.runner.engines, loop.trials[DEFAULT].latency_ms is not None
        timed = list(dict.fromkeys([*finalists, DEFAULT] if has_default else finalists))
        self.progress.note(f"timing {len(timed)} engines side by side")
        rounds = playoff.retime(loop.runner, timed, self.settings.seed)
        entries = []
        with folders.atomic(self.folder.finalists) as folder:
            for route in playoff.rank(finalists, loop.space.baseline, rounds):
                built = engines.find(route)
                assert built
                name = built.sha256[:16]
                if not (folder / name).exists():
                    folders.link_files(Path(engines.spec(route).folder), folder / name)
                share = dict(built.variant.precision_share)
                tf32 = "tf32" in self.target.host.info.dialect.precisions
                if "fp32" in share and tf32 and engines.spec(route).knobs.get("tf32") != "off":
                    share["tf32"] = share.pop("fp32")
                entries.append(
                    Finalist(
                        name,
                        built.sha256,
                        loop.space.values(route),
                        dict(route),
                        statistics.median(rounds[route]),
                        speedup(rounds[DEFAULT], rounds[route]) if has_default else None,
                        share,
                        built.variant.kept_high,
                    )
                )
            template = engines.template
            shortlist = Shortlist(
                self.target.host.info.platform,
                self.target.options,
                _copy_plugins(template.plugins, folder),
                template.signature,
                template.profiles,
                statistics.median(rounds[DEFAULT]) if has_default else None,
                tuple(entries),
                records.plain(provenance),
            )
            records.write(folder / self.folder.shortlist.name, shortlist)
        return shortlist


def _built_finalists(loop: Loop) -> list[Route]:
    """A finalist whose engine was deleted is built and measured again, which may unseat it."""

    def is_stale(route: Route) -> bool:
        built, trial = loop.runner.engines.find(route), loop.trials[route]
        return trial.latency_ms is not None and (built is None or built.sha256 != trial.engine)

    while stale := [route for route in (*loop.finalists(), DEFAULT) if is_stale(route)]:
        loop.attempt(stale[0], again=True)
    if not loop.finalists():
        raise PlanforgeError(_why_nothing_passed(loop))
    return loop.finalists()


def _why_nothing_passed(loop: Loop) -> str:
    tried = {r: t for r, t in loop.trials.items() if r != DEFAULT or r == loop.space.baseline}
    counts = ", ".join(f"{n} {s}" for s, n in Counter(t.status for t in tried.values()).items())
    closest = closest_miss(trial.gates for trial in tried.values())
    route, trial = list(tried.items())[closest or 0]
    if closest is None:
        detail = f"Route `{route!r}`: {trial.message}\nLogs are in {loop.runner.logs}."
    else:
        detail = (
            f"The closest miss was `{route!r}`: {trial.message}.\n"
            "Fix: allow a higher precision, or loosen the gate if that loss is acceptable."
        )
    return f"no route passed ({counts}), so nothing is released. {detail}"


def _copy_plugins(paths: tuple[str, ...], folder: Path) -> tuple[str, ...]:
    names = tuple(f"plugins/{Path(path).name}" for path in paths)
    if len(set(names)) < len(names):
        raise PlanforgeError("two of backend.plugins have the same file name. Rename one.")
    for path, name in zip(paths, names, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    return names

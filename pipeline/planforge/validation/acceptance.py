"""The validate stage: the finalists' own bytes, in a fresh process, on unseen data."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from planforge import progress
from planforge.accuracy import intervals, sample_counts
from planforge.accuracy.gate import Gate
from planforge.accuracy.settings import GateSettings
from planforge.accuracy.verdicts import closest_miss, failures
from planforge.backends.protocol import EngineSpec, Unavailable
from planforge.data.batches import batching
from planforge.data.batches.corners import corners
from planforge.data.formats.synthetic import feed_at
from planforge.data.sample import Sample
from planforge.data.sets.sample_file import spooled
from planforge.data.sets.sample_set import SampleSet
from planforge.errors import PlanforgeError
from planforge.graph.metadata import Export
from planforge.graph.reference import Reference
from planforge.io import digests, records
from planforge.io.frames import Arrays
from planforge.precision.registry import lowest_precision
from planforge.precision.sensitivity.ladder import read_ladders
from planforge.routes.route import Route
from planforge.runtime import recorded_sample
from planforge.runtime.manifest import GateResult, Rejection
from planforge.shapes.profile import Range
from planforge.shapes.signature import Shape
from planforge.tuning import advice
from planforge.tuning.serving.batch_sizes import Batcher
from planforge.tuning.target import Host, TargetFolder
from planforge.tuning.trials.results import EngineFiles, Finalist, Shortlist, Verdict
from planforge.validation.leaking_rows import judge_rows
from planforge.validation.noise_record import noise_record
from planforge.validation.packed_corners import packed_corners
from planforge.validation.serving_point import ServingCheck, TooSlow
from planforge.workers.client import ENGINE_FAULTS, LoadedEngine

_REPEATED_BATCHES = 4
_SEED = 0x5A3B1E  # a small one could repeat the user's own generated samples


@dataclass(frozen=True)
class Validation:
    host: Host
    gate: GateSettings
    deadline_seconds: float
    export: Export
    acceptance: SampleSet
    folder: TargetFolder
    note: Callable[[str], None]

    def run(self) -> Verdict:
        shortlist, data = records.read(Shortlist, self.folder.shortlist), self.acceptance.facts()
        reference, samples = Reference(self.export.runnable), self.acceptance.samples
        with progress.step("computing FP32's outputs at the profiles' corners"):
            derived = dict(corners(samples, shortlist.profiles, data.layout, reference))
            if shortlist.packing and any(map(shortlist.packing_of, shortlist.finalists)):
                derived |= packed_corners(derived, shortlist.packing, reference)
        rejected: list[Rejection] = []
        attempts: list[list[GateResult]] = []
        gate = Gate.of(self.gate, shortlist.signature, data.layout, data.class_outputs)
        batcher = Batcher(samples, shortlist.profiles, data.layout)
        corner_rows = max((len(batch.rows) for batch in derived.values()), default=0)
        serving = ServingCheck(batcher, reference, corner_rows, self.note)
        too_slow = 0
        fitted = batching.batches(samples, shortlist.profiles, data.layout)
        shown = progress.track(fitted, "batching the samples", data.samples, lambda b: len(b.rows))
        expected = (batching.with_expected(batch, reference) for batch in shown)
        with spooled(expected, self.folder.path) as batches:
            for place, finalist in enumerate(shortlist.finalists):
                precision = lowest_precision(finalist.precision_share)
                own = replace(gate, risk=intervals.risk_of(place, len(shortlist.finalists)))
                results, reason = [], sample_counts.too_few_samples(precision, self.gate, data)
                try:
                    if not reason:
                        finalist = self._timed(shortlist, finalist, serving)
                        results = self._judge(shortlist, finalist, own, batches, derived, serving)
                        reason = failures(results)
                except Unavailable:
                    raise
                except TooSlow as error:
                    reason, too_slow = str(error), too_slow + 1
                except ENGINE_FAULTS as error:
                    reason = str(error) or "the engine failed"
                if not reason:
                    if warning := sample_counts.warning(precision, self.gate, data):
                        self.note(warning)
                    provenance = {
                        "acceptance": {"sha256": data.sha256, "samples": data.samples}
                    } | noise_record(self.export, finalist)
                    first = tuple(attempts[0] if attempts else ())
                    return Verdict(
                        finalist,
                        tuple(results),
                        tuple(rejected),
                        data.random,
                        provenance,
                        corner_advice=advice.for_corners(first, derived),
                        first_gates=first,
                    )
                self.note(f"`{Route(finalist.changes)!r}` failed validation: {reason}")
                rejected.append(Rejection(finalist.route, reason))
                attempts.append(results)
        closest = closest_miss(attempts) or 0
        finalist, ladders = shortlist.finalists[closest], read_ladders(self.folder.finalists)
        fix = advice.fix_for(finalist.route, ladders, attempts[closest])
        if sample_counts.too_few_samples(
            lowest_precision(finalist.precision_share), self.gate, data
        ):
            fix = "Fix: add samples, or allow FP16 or FP32."
        is_low = all(lowest_precision(one.precision_share) != "fp32" for one in shortlist.finalists)
        if shortlist.spent_budget and is_low:
            cause = "the budget ended the search before a safer route was built"
            fix = fix.replace("Fix:", f"Fix: raise {shortlist.spent_budget}, as {cause}.\nOr:", 1)
        if too_slow == len(rejected):
            fix = "Fix: raise the limit, or build again when nothing else uses the machine."
        if hint := advice.for_corners(attempts[closest], derived):
            fix = f"{hint}\n{fix}"
        raise PlanforgeError(
            "no finalist passed validation, so nothing is released. The closest miss was "
            f"`{Route(finalist.changes)!r}`: {rejected[closest].reason}.\n{fix}"
        )

    def _timed(self, shortlist: Shortlist, finalist: Finalist, check: ServingCheck) -> Finalist:
        shipped = self._spec(shortlist, finalist, EngineFiles(finalist.folder, finalist.sha256))
        with self.host.worker(self.deadline_seconds) as worker:
            return check.within_limit(finalist, worker, shipped)

    def _judge(
        self,
        shortlist: Shortlist,
        finalist: Finalist,
        gate: Gate,
        batches: Callable[[], Iterator[Sample]],
        derived: dict[str, Sample],
        serving: ServingCheck,
    ) -> list[GateResult]:
        shipped = self._spec(shortlist, finalist, EngineFiles(finalist.folder, finalist.sha256))
        twin = finalist.equal_noise
        spec = self._spec(shortlist, finalist, twin) if twin else shipped
        precision = lowest_precision(finalist.precision_share)
        worker = self.host.worker(self.deadline_seconds)
        checking = progress.step("checking the profiles' corners", 2 * len(derived) + 2)
        with checking as step, worker, worker.load(spec) as engine:
            # The corners run first, to claim CUDA graphs, and are judged last, like the repeated
            # batches: state that one shape leaves behind for another shows only on the way back.
            for batch in derived.values():
                engine.run(batch.feed)
                step.done += 1
            total = self.acceptance.facts().samples
            shown = progress.track(batches(), "validating", total, lambda b: len(b.rows))
            scores = gate.measure(shown, engine.run)
            results = gate.judge(scores, "acceptance", precision)
            if any(score.value is None for score in scores):
                return results
            whole, gate = gate, gate.for_corners(scores)
            later = {name: [batch] for name, batch in derived.items()}
            later["repeat"] = list(itertools.islice(batches(), _REPEATED_BATCHES))
            for name, chosen in later.items():
                results += gate.judge(gate.measure(chosen, engine.run), name)
                step.done += 1
            results += judge_rows(derived, gate.layout, engine, serving.reference, spec)
            if finalist.serving and all(result.passed for result in results):
                results += serving.judge(finalist.serving, engine, spec, (whole, gate), precision)
            if not all(result.passed for result in results):
                return results
            if twin is None:
                self._record_sample(shortlist, engine)
                return results
            from planforge.validation import real_noise  # slow to import, and few models need it

            with worker.load(shipped) as noisy, progress.step("checking the real noise"):
                tried = itertools.chain(derived.values(), batches())
                results += real_noise.judge(self.export, tried, gate.layout, noisy.run, engine.run)
                self._record_sample(shortlist, noisy, self.export.facts().noisy_outputs)
        return results

    def _spec(self, shortlist: Shortlist, finalist: Finalist, engine: EngineFiles) -> EngineSpec:
        files = self.folder.finalists / engine.folder
        if digests.of_folder(files) != engine.sha256:
            raise PlanforgeError(f"{files} has changed since it was tuned. Run `dvc checkout`.")
        return EngineSpec(
            str(files),
            shortlist.signature,
            shortlist.profiles,
            shortlist.options | finalist.route,
            self.host.device,
            tuple(str(self.folder.finalists / name) for name in shortlist.plugins),
            packing=shortlist.packing,
        )

    def _record_sample(
        self, shortlist: Shortlist, engine: LoadedEngine, noisy: Collection[str] = ()
    ) -> None:
        """A model need not accept random values, so failing here does not stop the release."""
        feed, path = _synthetic_feed(shortlist), self.folder.path / recorded_sample.SAMPLE_FILE
        positive = {
            name: np.asarray(np.abs(array) + 0.5, array.dtype) if array.dtype.kind == "f" else array
            for name, array in feed.items()
        }
        why = "its outputs hold NaN"
        try:
            for attempt in (feed, positive):  # logarithms and roots need the second
                outputs = engine.run(attempt)
                if not any(np.isnan(array).any() for array in outputs.values()):
                    repeatable = {n: a for n, a in outputs.items() if n not in noisy}
                    return recorded_sample.write(path, attempt, repeatable)
        except ENGINE_FAULTS as error:
            why = str(error)
        self.note(f"`verify --run` will have no input, as a synthetic one does not run: {why}")
        return recorded_sample.write(path, {}, {})


def _synthetic_feed(shortlist: Shortlist) -> Arrays:
    """Random values at the smallest shapes that a profile takes. No sample goes into them."""
    profile = min(
        shortlist.profiles, key=lambda p: sum(math.prod(r.min) for r in p.shapes.values())
    )

    def least(allowed: Range) -> Shape:
        return tuple(
            low or min(high, 1) for low, high in zip(allowed.min, allowed.max, strict=True)
        )

    shapes = {name: least(allowed) for name, allowed in profile.shapes.items()}
    values = {name: allowed.min for name, allowed in profile.values.items()}
    return feed_at(shortlist.signature.inputs, shapes, values, _SEED)


def metrics(shortlist: Shortlist, verdict: Verdict) -> dict[str, object]:
    """The content of `metrics.json`, which `dvc metrics` and `dvc exp show` read."""
    winner, gates = verdict.winner, {}
    for result in verdict.gates:
        if result.on == "acceptance":
            gates[f"{result.output}.{result.title}"] = result.value
    keys = ("batch", "streams", "samples_per_second", "p99_ms")
    return {
        **({"serving": {k: getattr(winner.serving, k) for k in keys}} if winner.serving else {}),
        "latency_ms": {"default": shortlist.default_latency_ms, "tuned": winner.latency_ms},
        "speedup": winner.speedup.value if winner.speedup else None,
        "gates": gates,
    }

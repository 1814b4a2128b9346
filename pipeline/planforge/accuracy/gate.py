"""Comparing an engine with the reference. Whatever cannot be measured fails."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from planforge.accuracy import checks, intervals, pairing, verdicts
from planforge.accuracy.score import Check, Score, Scorer, Task, Unsound
from planforge.accuracy.settings import DETECTORS, LOSSES, GateSettings
from planforge.accuracy.tasks.detections import DetectionDrift
from planforge.accuracy.tasks.registry import TASKS
from planforge.accuracy.worst_sample import WorstSample
from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.io.frames import Arrays
from planforge.precision.registry import PRECISIONS
from planforge.runtime.manifest import GateResult
from planforge.shapes.signature import Signature

MEDIAN_DRIFT_LIMIT = 0.35
_CORNER_DETECTION_FLOOR = 0.6  # a corner may hold just a few detections
_CORNER_DETECTION_DRIFT = 0.1


@dataclass(frozen=True)
class Gate:
    checks: tuple[Check, ...]
    layout: Layout
    strict: bool = False
    on_derived_inputs: bool = False
    risk: float = intervals.RISK  # that `proven` is wrong

    @staticmethod
    def of(
        settings: GateSettings,
        signature: Signature,
        layout: Layout,
        class_outputs: Collection[str] = (),
    ) -> "Gate":
        found = checks.expand(settings, signature, layout, class_outputs)
        return Gate(tuple(found), layout, settings.strict)

    @property
    def measured(self) -> object:
        """What decides the scores. A change of limits alone needs no new measurement."""
        return [
            replace(c, settings=replace(c.settings, limit=None, floor=None)) for c in self.checks
        ]

    def measure(self, batches: Iterable[Sample], run: Callable[[Arrays], Arrays]) -> list[Score]:
        try:
            scorers = self.compare(batches, run)
        except Unsound as error:
            return [Score("sound", "sound", error.output, None, 0, str(error))]
        scores = []
        for check, scorer in zip(self.checks, scorers, strict=True):
            if isinstance(scorer, WorstSample):
                scores += scorer.scores_for(check)
            else:
                # Where a corner holds no detections, the drift compares its best candidates.
                found = scorer.scores()
                scores += [s for s in found if s.value is not None or not self.on_derived_inputs]
        return scores

    def compare(self, batches: Iterable[Sample], run: Callable[[Arrays], Arrays]) -> list[Scorer]:
        """Each check's scorer, once it has seen every sample."""
        keys = [replace(c, name="drift", drift="worst") if c.drift else c for c in self.checks]
        scorers = {key: self._scorer(key) for key in keys}
        detectors = (c.settings for c in self.checks if c.settings.metric in DETECTORS)
        listed = {name: str(one.output) for one in detectors for name, _ in checks.parts_of(one)}
        seen: set[str] = set()
        for batch in batches:
            for pair in pairing.pairs(batch, run(batch.feed), self.layout, listed):
                for scorer in scorers.values():
                    if not (isinstance(scorer, Task) and pair.content in seen):
                        scorer.add(pair)
                seen.add(pair.content)
        if not seen:
            raise Unsound("", "there are no samples to compare")
        return [scorers[key] for key in keys]

    def _scorer(self, check: Check) -> Scorer:
        metric = str(check.settings.metric)
        if metric == "detection" and check.drift:
            return DetectionDrift(check)
        return TASKS[metric](check, self.risk) if metric in TASKS else WorstSample(check)

    def judge(self, scores: Sequence[Score], on: str, precision: str = "fp32") -> list[GateResult]:
        """`precision` is the one that the engine's graph was written in."""
        by_name = {(check.name, check.settings.output or ""): check for check in self.checks}
        results = []
        for score in scores:
            check = by_name.get((score.check, score.output))
            settings = check.settings if check else None
            if check and check.drift:
                if (limit := self._drift_limit(check, precision)) is None:
                    continue  # it was measured only to size the corners' limits
                settings = replace(check.settings, limit=limit)
            results.append(verdicts.judge(score, settings, on, self.strict and on == "acceptance"))
        return results

    def _drift_limit(self, check: Check, precision: str) -> float | None:
        settings, limit = check.settings, PRECISIONS[precision].drift_limit
        if self.on_derived_inputs:
            worst = settings.limit or 0.0
            return min(worst, 0.9) if check.drift == "median" else worst
        if check.drift == "median":
            of_detections = limit if settings.metric == "detection" else None
            return min(MEDIAN_DRIFT_LIMIT, of_detections or 1)
        if settings.metric == "detection":
            # Rounding can hand an object to another candidate, or take it off a filtered list.
            is_filtered = settings.detection.classes or settings.detection.count
            return None if is_filtered or limit is None else 3 * limit
        return limit if settings.metric == "relative" else None  # integers flip at near ties

    def _allowed_errors(self, scores: Sequence[Score]) -> dict[str, float]:
        """By output, for those that hold one vector for each sample."""
        tasks = {
            (check.name, check.settings.output): TASKS.get(str(check.settings.metric), Task)
            for check in self.checks
            if not (check.drift or check.positions)
        }
        allowed: dict[str, float] = {}
        for result in self.judge(scores, "acceptance"):
            if error := tasks.get((result.check, result.output), Task).allowed_error(result):
                allowed[result.output] = min(error, allowed.get(result.output, error))
        return allowed

    def for_corners(self, scores: Sequence[Score]) -> "Gate":
        """The gate for a few derived inputs, given the `scores` on the acceptance set.

        They have no labels and are too few for statistics. So in place of a task check, the error
        must stay near what the same engine showed on real samples.
        """
        values = {(score.check, score.output): score.value or 0.0 for score in scores}
        unsure = {
            output
            for check in self.checks
            if TASKS.get(str(check.settings.metric), Task).unsure_at_corners
            for output, _ in checks.parts_of(check.settings)
        }
        # Their scores are near zero there, where any error would look large.
        scales = {
            score.output: score.scale for score in scores if score.scale and score.output in unsure
        }
        allowed = self._allowed_errors(scores)
        kept, worst = [], {}
        for check in self.checks:
            settings, is_detection = check.settings, check.settings.metric in DETECTORS
            if check.drift:
                least = _CORNER_DETECTION_DRIFT if is_detection else checks.RELATIVE_LIMIT
                shown = values.get((check.name, str(settings.output)), 0.0)
                if check.drift == "worst":  # it comes before the median, which shares its limit
                    # A short text's errors do not average out in its pooled vector.
                    pooled = min(6 * shown, allowed.get(str(settings.output), 0.0))
                    worst[settings.output] = max(least, 3 * shown, pooled)
                settings = replace(settings, limit=worst[settings.output])
                check = replace(check, least_scale=scales.get(str(settings.output), 0.0))
            elif is_detection:
                settings = replace(
                    settings, metric="detection", limit=None, floor=_CORNER_DETECTION_FLOOR
                )
            elif settings.metric not in LOSSES:
                continue
            kept.append(replace(check, settings=settings))
        return Gate(tuple(kept), self.layout, on_derived_inputs=True)

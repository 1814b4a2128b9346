"""Comparing an engine with the reference. Whatever cannot be measured fails."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from planforge.accuracy import checks, pairing, verdicts
from planforge.accuracy.checks import Check
from planforge.accuracy.score import Score, Scorer
from planforge.accuracy.settings import LOSSES, CheckSettings, GateSettings
from planforge.accuracy.tasks.detections import Detections
from planforge.accuracy.tasks.registry import TASKS
from planforge.accuracy.worst_sample import WorstSample
from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.io.frames import Arrays
from planforge.precision.registry import PRECISIONS
from planforge.runtime.manifest import GateResult
from planforge.shapes.signature import Signature

_CORNER_DETECTION_FLOOR = 0.6  # a corner may hold just a few detections


@dataclass(frozen=True)
class Gate:
    checks: tuple[Check, ...]
    layout: Layout
    strict: bool = False
    on_derived_inputs: bool = False

    @staticmethod
    def of(
        settings: GateSettings,
        signature: Signature,
        layout: Layout,
        class_outputs: Collection[str] = (),
    ) -> "Gate":
        return Gate(
            tuple(checks.expand(settings, signature, class_outputs)), layout, settings.strict
        )

    @property
    def measured(self) -> object:
        """What decides the scores. A change of limits alone needs no new measurement."""
        return [(c.name, replace(c.settings, limit=None, floor=None)) for c in self.checks]

    def measure(self, batches: Iterable[Sample], run: Callable[[Arrays], Arrays]) -> list[Score]:
        scorers = [self._scorer(check) for check in self.checks]
        detectors = (check for check in self.checks if check.settings.metric == "detection")
        listed = {output: check.outputs[0] for check in detectors for output in check.outputs}
        empty = True
        try:
            for batch in batches:
                for pair in pairing.pairs(batch, run(batch.feed), self.layout, listed):
                    empty = False
                    for scorer in scorers:
                        scorer.add(pair)
            if empty:
                raise pairing.Unsound("", "there are no samples to compare")
        except pairing.Unsound as error:
            return [Score("sound", "sound", error.output, None, 0, str(error))]
        return [score for scorer in scorers for score in scorer.scores()]

    def _scorer(self, check: Check) -> Scorer:
        if check.settings.metric == "detection":
            return Detections(check.name, check.settings, self.on_derived_inputs)
        return TASKS.get(str(check.settings.metric), WorstSample)(check.name, check.settings)

    def judge(self, scores: Sequence[Score], on: str, precision: str = "fp32") -> list[GateResult]:
        """`precision` is the one that the engine's graph was written in."""
        by_name = {(check.name, check.settings.output or ""): check for check in self.checks}
        results = []
        for score in scores:
            check = by_name.get((score.check, score.output))
            settings = check.settings if check else None
            if check and check.by_precision:
                settings = replace(check.settings, limit=PRECISIONS[precision].drift_limit)
            if not (settings and settings.metric in LOSSES and settings.limit is None):
                results.append(
                    verdicts.judge(score, settings, on, self.strict and on == "acceptance")
                )
        return results

    def for_corners(self, scores: Sequence[Score]) -> "Gate":
        """The gate for a few derived inputs, given the `scores` on the acceptance set.

        They have no labels and are too few for statistics. So in place of a task check, the error
        must stay near what the same engine showed on real samples.
        """
        drift = {score.output: score.value or 0.0 for score in scores if score.check == "drift"}
        kept = []
        for check in self.checks:
            settings, output = check.settings, check.settings.output
            if check.name == "drift" and settings.limit is None and output in drift:
                worst = max(checks.RELATIVE_LIMIT, 3 * drift[output])
                kept.append(Check("drift", CheckSettings("relative", worst, output)))
                kept.append(
                    Check("median_drift", CheckSettings("median_relative", min(worst, 0.9), output))
                )
            elif settings.metric == "detection":
                kept.append(
                    Check(check.name, replace(settings, limit=None, floor=_CORNER_DETECTION_FLOOR))
                )
            elif settings.metric in LOSSES and check.name != "median_drift":
                kept.append(check)
        return Gate(tuple(kept), self.layout, on_derived_inputs=True)

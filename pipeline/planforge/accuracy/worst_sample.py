"""A loss at its worst over the samples, or at their median."""

import functools
from collections.abc import Callable

import numpy as np

from planforge import losses
from planforge.accuracy import magnitudes
from planforge.accuracy.score import Check, Pair, Score, Scorer, Unsound
from planforge.io.frames import Array
from planforge.processing import slicing


class WorstSample(Scorer):
    """It sees copies too, since an engine may get only one of them wrong."""

    def __init__(self, bound: Check) -> None:
        super().__init__(bound)
        table: dict[str, Callable[[Array, Array], float]] = {
            "l0": functools.partial(losses.l0, atol=self.check.atol, rtol=self.check.rtol),
            "l1": losses.l1,
            "l2": losses.l2,
            "lInf": losses.linf,
            "cosine": magnitudes.cosine_loss,
            "mismatch": lambda actual, expected: float(np.mean(actual != expected)),
        }
        self._loss = table.get(str(self.check.metric))
        self._relative = magnitudes.RelativeErrors()
        self._losses: list[float] = []
        self._seen: list[tuple[str, str]] = []  # each sample's content and origin

    def add(self, pair: Pair) -> None:
        if self.output not in pair.expected:
            return
        actual, expected = (
            self.part(pair.actual[self.output]),
            self.part(pair.expected[self.output]),
        )
        if (counted := self._counted(expected)) is None:
            return
        if actual.shape != expected.shape:
            problem = f"it has another number of detections for {pair.row.origin}"
            raise Unsound(self.output, f"{problem}, so `{self.name}` cannot compare its values")
        if self.check.metric != "mismatch":  # float64 cannot tell large integers apart
            actual, expected = magnitudes.widened(actual), magnitudes.widened(expected)
        if self._loss is None:
            self._relative.add(actual, expected, counted)
        else:
            self._losses.append(
                self._loss(actual[counted], expected[counted]) if actual.size else 0
            )
        self._seen.append((pair.content, pair.row.origin))

    def _counted(self, expected: Array) -> Array | None:
        """None if other checks cover it all."""
        bound = self.bound
        counted = slicing.selected(self.key, expected.shape, bound.inside or ["..."])
        counted &= ~slicing.selected(self.key, expected.shape, bound.outside)
        return None if bound.outside and not counted.any() else counted

    def _values(self) -> Array:
        return (
            np.array(self._losses) if self._loss else self._relative.values(self.bound.least_scale)
        )

    def scores(self) -> list[Score]:
        return self.scores_for(self.bound)

    def scores_for(self, check: Check) -> list[Score]:
        """The two drifts of an output share one scorer."""
        if not self._seen:
            return []
        values, metric = self._values(), str(check.settings.metric)
        metric = metric if self._loss else "relative"
        distinct = {content: index for index, (content, _) in enumerate(self._seen)}
        worst = int(np.argmax(values))
        value, note = float(values[worst]), f"worst: {self._seen[worst][1]}"
        if check.drift == "median" or check.settings.metric == "median_relative":
            value, note = float(np.median(values[list(distinct.values())])), ""
            metric = metric if self._loss else "median_relative"
        scale = self._relative.typical_scale
        return [Score(check.name, metric, self.output, value, len(distinct), note, scale=scale)]

"""A loss at its worst over the samples."""

import functools
from collections.abc import Callable

import numpy as np

from planforge import losses
from planforge.accuracy.score import Score, Scorer
from planforge.accuracy.settings import CheckSettings
from planforge.data.sample import Row
from planforge.io.frames import Array


def _rms_error(actual: Array, expected: Array) -> float:
    return losses.rms(actual - expected)


class WorstSample(Scorer):
    def __init__(self, name: str, check: CheckSettings) -> None:
        super().__init__(name, check)
        self._metric = str(check.metric)
        table: dict[str, Callable[[Array, Array], float]] = {
            "l0": functools.partial(losses.l0, atol=check.atol, rtol=check.rtol),
            "l1": losses.l1,
            "l2": losses.l2,
            "lInf": losses.linf,
            "cosine": losses.cosine,
            "relative": _rms_error,
            "median_relative": _rms_error,
            "mismatch": lambda actual, expected: float(np.mean(actual != expected)),
        }
        self._loss = table[self._metric]
        self._seen: list[tuple[float, float, str]] = []

    def _add(self, row: Row, actual: Array, expected: Array) -> None:
        if self._metric != "mismatch":  # float64 cannot tell large integers apart
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        loss = self._loss(actual, expected) if actual.size else 0.0
        scale = losses.rms(expected) if self._loss is _rms_error else 1.0
        self._seen.append((loss, scale, row.origin))

    def scores(self) -> list[Score]:
        values, scales, origins = zip(*self._seen, strict=True)
        # A sample whose reference is near zero is measured against a typical one.
        scaled = np.array(values) / np.maximum(scales, max(float(np.median(scales)), 1e-12))
        worst = int(np.argmax(scaled))
        value, note = float(scaled[worst]), f"worst: {origins[worst]}"
        if self._metric == "median_relative":
            value, note = float(np.median(scaled)), ""
        return [Score(self.name, self._metric, self.output, value, len(values), note)]

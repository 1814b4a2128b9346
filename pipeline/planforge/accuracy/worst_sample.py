"""A loss at its worst over the samples."""

import functools
from collections.abc import Callable

import numpy as np

from planforge.accuracy import losses
from planforge.accuracy.score import Pair, Score
from planforge.accuracy.settings import CheckSettings
from planforge.frames import Array


class WorstSample:
    def __init__(self, name: str, check: CheckSettings) -> None:
        self._name, self._metric, self._output = name, str(check.metric), str(check.output)
        table: dict[str, Callable[[Array, Array], float]] = {
            "l0": functools.partial(losses.l0, atol=check.atol, rtol=check.rtol),
            "l1": losses.l1,
            "l2": losses.l2,
            "lInf": losses.linf,
            "cosine": losses.cosine,
            "relative": lambda actual, expected: losses.rms(actual - expected),
            "mismatch": lambda actual, expected: float(np.mean(actual != expected)),
        }
        self._loss = table[self._metric]
        self._seen: list[tuple[float, float, str]] = []

    def add(self, pair: Pair) -> None:
        if self._output not in pair.expected:
            return
        actual, expected = pair.actual[self._output], pair.expected[self._output]
        if self._metric != "mismatch":  # float64 cannot tell large integers apart
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        loss = self._loss(actual, expected) if actual.size else 0.0
        scale = losses.rms(expected) if self._metric == "relative" else 1.0
        self._seen.append((loss, scale, pair.row.origin))

    def scores(self) -> list[Score]:
        values, scales, origins = zip(*self._seen, strict=True)
        # A sample whose reference is near zero is measured against a typical one.
        relative = np.array(values) / np.maximum(scales, max(float(np.median(scales)), 1e-12))
        worst = int(np.argmax(relative))
        value, note = float(relative[worst]), f"worst: {origins[worst]}"
        return [Score(self._name, self._metric, self._output, value, len(values), note)]

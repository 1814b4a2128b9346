"""Measurements of accuracy. They are stored; verdicts are derived from them and the limits."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from planforge.accuracy.settings import CheckSettings, parse_slice
from planforge.data.sample import Row
from planforge.errors import ConfigError
from planforge.io.frames import Array, Arrays
from planforge.shapes.signature import TensorSpec


@dataclass(frozen=True)
class Score:
    check: str
    metric: str
    output: str
    value: float | None  # None if it could not be measured; `note` then says why
    samples: int
    note: str = ""
    interval: tuple[float, ...] | None = None  # one-sided 95% bounds, paired with the reference
    reference: float | None = None  # FP32's score, where that is not 1 by definition


@dataclass(frozen=True)
class Pair:
    """One sample's outputs from the engine and from the reference, without padding."""

    row: Row
    actual: Arrays
    expected: Arrays


class Scorer:
    """Takes the samples one at a time, and keeps only what it needs of them."""

    def __init__(self, name: str, check: CheckSettings) -> None:
        self.name, self.check = name, check
        self.key = f"gate.checks.{name}"
        self.output = check.output or ""

    def add(self, pair: Pair) -> None:
        if self.output in pair.expected:
            sides = (pair.actual[self.output], pair.expected[self.output])
            self._add(pair.row, *(self.part(side, self.check.slice) for side in sides))

    def part(self, values: Array, text: str | None) -> Array:
        try:
            part = np.asarray(values[parse_slice(self.key, text)])
        except (IndexError, ValueError):
            part = values[:0] if values.ndim else np.empty(0)
        if values.size and not part.size:
            problem = (
                f"it selects nothing of a sample's output, whose shape is {list(values.shape)}."
            )
            raise ConfigError(f"{self.key}.slice", text, problem, "leave the batch axis out of it.")
        return part

    def _add(self, row: Row, actual: Array, expected: Array) -> None:
        raise NotImplementedError

    def scores(self) -> list[Score]:
        raise NotImplementedError


class Task(Scorer):
    """A subclass in any module of `tasks` becomes a metric. Its docstring says what it scores."""

    metric: ClassVar[str]
    limit: ClassVar[float]  # by default: the share of FP32's score that an engine must keep

    @staticmethod
    def recognise(outputs: Sequence[TensorSpec], labelled: Collection[str]) -> list[CheckSettings]:
        """A check for each of these outputs that is beyond doubt this task's.

        `labelled` are those whose largest value tends to be at the sample's label.
        """
        return []

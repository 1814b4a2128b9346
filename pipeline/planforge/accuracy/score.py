"""Measurements of accuracy, which are stored, and verdicts, which are derived from them."""

from dataclasses import dataclass
from typing import Protocol

from planforge.data.sample import Row
from planforge.frames import Arrays


@dataclass(frozen=True)
class Score:
    check: str
    metric: str
    output: str
    value: float | None  # None if it could not be measured; `note` then says why
    samples: int
    note: str = ""


@dataclass(frozen=True)
class Pair:
    """One sample's outputs from the engine and from the reference, without padding."""

    row: Row
    actual: Arrays
    expected: Arrays


class Scorer(Protocol):
    def add(self, pair: Pair) -> None: ...

    def scores(self) -> list[Score]: ...

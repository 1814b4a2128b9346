"""What calibration learns about a graph."""

from dataclasses import dataclass, field
from pathlib import Path

from planforge import records


@dataclass(frozen=True)
class Statistics:
    samples: int
    # The largest finite magnitude in each float tensor of the main graph.
    peaks: dict[str, float] = field(default_factory=dict)
    # How many NaN and infinite values were left out of `peaks`, for the tensors that had any.
    ignored: dict[str, int] = field(default_factory=dict)
    # Multiply-accumulates by node, over all the samples.
    work: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def read(folder: Path) -> "Statistics":
        return records.read(Statistics, folder / "statistics.json")

    def write(self, folder: Path) -> None:
        records.write(folder / "statistics.json", self)

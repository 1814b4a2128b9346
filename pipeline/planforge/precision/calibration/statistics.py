"""What calibration learns about a graph."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from planforge.io import frames, records
from planforge.io.frames import Array, Arrays
from planforge.precision.calibration import histogram


@dataclass(frozen=True)
class Statistics:
    samples: int
    # The largest finite magnitude in each float tensor. Padding counts: it can overflow too.
    peaks: dict[str, float] = field(default_factory=dict)
    # How many NaN and infinite values were left out, for the tensors that had any.
    ignored: dict[str, int] = field(default_factory=dict)
    # Multiply-accumulates by node, over all the samples.
    work: dict[str, float] = field(default_factory=dict)
    # For the tensors that may be quantized, without padding: magnitudes, each channel's lowest
    # and highest value, and the second moments that guide the rounding of weights.
    histograms: Arrays = field(default_factory=dict)
    extremes: Arrays = field(default_factory=dict)
    moments: Arrays = field(default_factory=dict)
    # Each channel's magnitudes, for the inputs of matrix products, which smoothing rescales.
    channel_histograms: Arrays = field(default_factory=dict)

    def range(self, name: str, method: str, unsigned: bool) -> tuple[float, float]:
        """The lowest and highest value to keep. Zero is always within them."""
        low, high = float(self.extremes[name][0].min()), float(self.extremes[name][1].max())
        peak = max(high, -low)
        levels = int(255 * peak / (high - low)) if unsigned and peak else 127
        limit = histogram.threshold(self.histograms[name], peak, method, levels)
        return max(low, -limit), min(high, limit)

    @property
    def dead_tensors(self) -> list[str]:
        return [name for name, extremes in self.extremes.items() if not extremes.any()]

    @staticmethod
    def read(folder: Path) -> "Statistics":
        with (folder / "histograms.bin").open("rb") as stream:
            sparse, extremes, moments, by_channel = frames.read(stream)[1]
        histograms = {name: _dense(*pairs) for name, pairs in sparse.items()}
        plain = records.read(Statistics, folder / "statistics.json")
        return replace(
            plain,
            histograms=histograms,
            extremes=extremes,
            moments=moments,
            channel_histograms=by_channel,
        )

    def write(self, folder: Path) -> None:
        plain = Statistics(self.samples, self.peaks, self.ignored, self.work)
        records.write(folder / "statistics.json", plain)
        sparse = {n: np.stack([np.flatnonzero(c), c[c > 0]]) for n, c in self.histograms.items()}
        with (folder / "histograms.bin").open("wb") as stream:
            frames.write(
                stream, None, [sparse, self.extremes, self.moments, self.channel_histograms]
            )


def _dense(bins: Array, counts: Array) -> Array:
    dense = np.zeros(histogram.BINS, np.int64)
    dense[bins] = counts
    return dense

"""What decides the bytes of a graph variant, besides the model and the code."""

import hashlib
from collections.abc import Mapping

from planforge.io import digests
from planforge.precision.registry import PRECISIONS
from planforge.variants.writer import VariantWriter


class VariantContent:
    """Only the calibration that a variant reads counts, so adding a precision keeps the others."""

    def __init__(self, writer: VariantWriter) -> None:
        self._writer = writer
        statistics, scales = writer.rewriter.statistics, hashlib.sha256()
        histograms = (statistics.histograms, statistics.channel_histograms)
        for arrays in (*histograms, statistics.extremes, statistics.moments):
            for name in sorted(arrays):
                scales.update(name.encode() + arrays[name].tobytes())
        self._ranges = digests.of_value([statistics.peaks, statistics.work])
        self._scales = scales.hexdigest()

    def __call__(self, knobs: Mapping[str, str]) -> object:
        recipe = self._writer.recipe(knobs)
        return [
            {name: value for name, value in knobs.items() if name != f"{recipe.precision}_rung"},
            sorted(recipe.high),
            self._ranges if recipe.precision != "fp32" else None,
            self._scales if PRECISIONS[recipe.precision].needs_scales else None,
        ]

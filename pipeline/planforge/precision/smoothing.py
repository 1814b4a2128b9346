"""Moving outliers from activations into weights before both are quantized, as in SmoothQuant."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from planforge.graph import walk
from planforge.graph.edit import Editor
from planforge.precision import histogram, scales
from planforge.precision.sites import Site
from planforge.precision.statistics import Statistics


def smooth(
    editor: Editor, sites: Sequence[Site], statistics: Statistics, strength: float
) -> tuple[list[Site], Statistics]:
    """Returns the sites and the statistics as they are afterwards."""
    readers: dict[ir.Value, list[Site]] = {}
    for site in sites:
        if not site.is_conv and statistics.extremes[walk.name_of(site.activation)].shape[1] > 1:
            readers.setdefault(site.activation, []).append(site)
    extremes, histograms = dict(statistics.extremes), dict(statistics.histograms)
    changed = {}
    for activation, group in readers.items():
        seen = extremes[walk.name_of(activation)]
        weight_peaks = np.max([scales.channel_peaks(s.weights, 1 - s.axis) for s in group], axis=0)
        peaks = np.abs(seen).max(0)
        shift = _floored(peaks) ** strength / _floored(weight_peaks) ** (1 - strength)
        shift = (shift / np.median(shift)).astype(np.float32)  # near 1, so that FP16 can hold all
        factor = editor.constant(f"{activation.name}/smoothing", 1 / shift)
        product = editor.node(
            f"{activation.name}/smoothed",
            "Mul",
            [activation, factor],
            activation.dtype,
            activation.shape,
        )
        smoothed = editor.after_definition(activation, product)
        extremes[walk.name_of(smoothed)] = seen / shift
        # Its distribution was never seen, so every method comes to its peak.
        histograms[walk.name_of(smoothed)] = np.zeros(histogram.BINS, np.int64)
        for site in group:
            scaled = site.weights * scales.along(shift, 1 - site.axis, 2)
            weight = editor.constant(f"{site.weight.name}/smoothed", scaled)
            site.node.replace_input_with(0, smoothed)
            site.node.replace_input_with(1, weight)
            changed[site] = replace(site, activation=smoothed, weight=weight)
    after = replace(statistics, extremes=extremes, histograms=histograms)
    return [changed.get(site, site) for site in sites], after


def _floored(peaks: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(peaks, max(float(peaks.max()) * 1e-3, 1e-12)))

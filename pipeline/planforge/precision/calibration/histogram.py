"""Magnitudes counted in fixed bins, and the clipping threshold that each method draws from them.

A bin is a float32's exponent and top six mantissa bits. As no sample decides the bins, the counts
cannot depend on batch size or order, and each bin is under 1.6% wide at any magnitude.
"""

import numpy as np

from planforge.io.frames import Array

METHODS = ("max", "percentile", "entropy", "mse")
_SHIFT = 17
BINS = 255 << (23 - _SHIFT)  # the next exponent is infinity's and NaN's
_EDGES = (np.arange(BINS + 1, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
_PERCENTILE = 0.9999
_LINEAR_BINS = 2048
# A channel's own bins are coarser: four to an octave, from 2**-12 to 2**16.
_COARSE_SHIFT, _FIRST_COARSE, _COARSE_BINS = 21, (127 - 12) * 4, 28 * 4
_COARSE_EDGES = _EDGES[:: 1 << (_COARSE_SHIFT - _SHIFT)][_FIRST_COARSE:][: _COARSE_BINS + 1]


def count(values: Array) -> Array:
    bits = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint32)
    return np.bincount((bits & 0x7FFFFFFF) >> _SHIFT, minlength=BINS)[:BINS]


def count_channels(values: Array) -> Array:
    """A row of coarse counts for each channel of the last axis."""
    channels = values.shape[-1]
    bins = np.abs(values, dtype=np.float32).reshape(-1, channels).view(np.int32)
    bins >>= _COARSE_SHIFT
    bins.clip(_FIRST_COARSE, _FIRST_COARSE + _COARSE_BINS - 1, out=bins)
    bins += np.arange(channels, dtype=np.int32) * _COARSE_BINS - _FIRST_COARSE
    counts = np.bincount(bins.ravel("K"), minlength=channels * _COARSE_BINS)
    return counts.reshape(channels, -1).astype(np.uint32)


def merge_channels(counts: Array, peaks: Array, divisors: Array) -> Array:
    """What `count` would have given, nearly, had each channel been divided by its divisor."""
    centres = np.append(0, (_COARSE_EDGES[1:-1] + _COARSE_EDGES[2:]) / 2)
    tops = np.append(_COARSE_EDGES[1:-1], np.inf)
    magnitudes = np.where(tops > peaks[:, None], peaks[:, None], centres) / divisors[:, None]
    bins = magnitudes.astype(np.float32).view(np.uint32) >> _SHIFT
    return np.bincount(bins.ravel(), counts.ravel(), BINS)[:BINS].astype(np.int64)


def threshold(counts: Array, peak: float, method: str, levels: int) -> float:
    """The magnitude at which to clip, when `levels` steps lie between zero and it."""
    used = np.flatnonzero(counts[1:]) + 1  # zeros are exact under any scale
    used = used[_EDGES[used] <= peak]  # the range may leave out values that cannot matter
    if method == "max" or not used.size:
        return peak
    weights, tops = counts[used].astype(np.float64), np.minimum(_EDGES[used + 1], peak)
    if method == "percentile":
        return float(tops[np.searchsorted(np.cumsum(weights), _PERCENTILE * weights.sum())])
    if method == "entropy":
        return _least_divergence(_EDGES[used], tops, weights, levels)
    centres = (_EDGES[used] + tops) / 2
    candidates = tops[-640:, None]  # ten octaves
    rounding = np.minimum((candidates / levels) ** 2 / 12, centres**2)
    errors = np.where(centres > candidates, (centres - candidates) ** 2, rounding) @ weights
    return float(candidates[np.argmin(errors), 0])


def _least_divergence(bottoms: Array, tops: Array, weights: Array, levels: int) -> float:
    """The threshold whose quantized distribution is closest to the real one, by KL divergence."""
    edges, below = np.linspace(0, tops[-1], _LINEAR_BINS + 1), np.cumsum(weights)
    points = (
        np.column_stack([bottoms, tops]).ravel(),
        np.column_stack([below - weights, below]).ravel(),
    )
    linear = np.diff(np.interp(edges, *points))
    best = (np.inf, float(tops[-1]))
    for end in range(_LINEAR_BINS, levels, -16):
        real = linear[:end].copy()
        real[-1] += linear[end:].sum()
        level, filled = np.arange(end) * levels // end, real > 0
        spread = np.bincount(level, linear[:end]) / np.maximum(np.bincount(level, filled), 1)
        p, q = real[filled] / real.sum(), np.maximum(spread[level][filled], 1e-12)
        best = min(best, (float(p @ np.log(p * q.sum() / q)), float(edges[end])))
    return best[1]

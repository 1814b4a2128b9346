"""One-sided 95% confidence bounds. Pairing each sample with its reference makes them tight."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from planforge.io.frames import Array

_Z = 1.6449

Bounds = tuple[float, float]


def of_accuracy(ours: Array, theirs: Array) -> Bounds:
    """For the engine's hit rate. Bonett and Price's, which stays honest when no sample differs."""
    count = len(ours) + 2
    won, lost = ((np.sum(a & ~b) + 1) / count for a, b in ((ours, theirs), (theirs, ours)))
    margin = _Z * math.sqrt((won + lost - (won - lost) ** 2) / count)
    centre = float(np.mean(theirs) + won - lost)
    # One sample more below: with only a handful of changes, `proven` would be too bold.
    return max(centre - margin - 1 / count, 0.0), min(centre + margin, 1.0)


def of_share(hits: float, count: int) -> Bounds:
    """Wilson's."""
    share, pull = hits / count, _Z**2 / count
    margin = _Z * math.sqrt(share * (1 - share) / count + pull / (4 * count))
    return (share + pull / 2 - margin) / (1 + pull), min(
        (share + pull / 2 + margin) / (1 + pull), 1.0
    )


def of_mean(values: Sequence[float]) -> Bounds:
    mean = float(np.mean(values))
    margin = _Z * float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else 1.0
    return mean - margin, min(mean + margin, 1.0)


def by_bootstrap(difference: Callable[[Array], float], count: int, reference: float) -> Bounds:
    """`difference` is the engine's score minus FP32's, on the samples at the given positions."""
    rng = np.random.default_rng(0)
    differences = np.array([difference(rng.integers(0, count, count)) for _ in range(200)])
    # A resample may lack a class that the metric needs.
    usable = differences[np.isfinite(differences)]
    low, high = np.quantile(usable if usable.size else [difference(np.arange(count))], [0.05, 0.95])
    # No resample can show a loss that these samples happened to miss.
    return reference + min(float(low), -3 * abs(reference) / count), reference + float(high)

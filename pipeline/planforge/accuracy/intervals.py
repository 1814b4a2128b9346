"""One-sided 95% confidence bounds. Pairing each sample with its reference makes them tight.

`risk` is the chance that a lower bound is too high. The tokens or pixels of one sample may all go
wrong together, so a lower bound counts samples and not decisions.
"""

import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from planforge.io.frames import Array

RISK = 0.05

Bounds = tuple[float, float]


def risk_of(place: int, finalists: int) -> float:
    """The finalists share the risk. The first gets most of it, as it is usually the one to ship."""
    if finalists == 1:
        return RISK
    return 0.8 * RISK if place == 0 else 0.2 * RISK / (finalists - 1)


def _z(risk: float = RISK) -> float:
    return statistics.NormalDist().inv_cdf(1 - risk)


def _worth(sizes: Array) -> float:
    """The number of equal samples that weigh as much as samples of these sizes. Kish's."""
    return float(sizes.sum()) ** 2 / float(np.square(sizes, dtype=np.float64).sum())


def of_accuracy(ours: Array, theirs: Array, owners: Array, risk: float = RISK) -> Bounds:
    """For the engine's hit rate. Bonett and Price's, which stays honest when no sample differs.

    `owners` numbers the sample of each decision.
    """

    def estimate(count: float) -> tuple[float, float]:
        shares = (float(np.mean(a & ~b)) for a, b in ((ours, theirs), (theirs, ours)))
        won, lost = ((share * count + 1) / (count + 2) for share in shares)
        variance = (won + lost - (won - lost) ** 2) / (count + 2)
        return float(np.mean(theirs)) + won - lost, math.sqrt(variance)

    samples = _worth(np.bincount(owners))
    centre, error = estimate(samples)
    # One sample more below: with only a handful of changes, `proven` would be too bold.
    low = centre - _z(risk) * error - 1 / (samples + 2)
    change = ours.astype(np.float64) - theirs
    between_samples = float(np.linalg.norm(np.bincount(owners, change - change.mean()))) / len(ours)
    centre, error = estimate(len(ours))
    return max(low, 0.0), min(centre + _z() * max(error, between_samples), 1.0)


def of_share(share: float, sizes: Array, risk: float = RISK) -> Bounds:
    """Wilson's. `sizes` is the number of decisions in each sample."""
    count = _worth(sizes)

    def bound(z: float) -> float:
        pull = z**2 / count
        margin = z * math.sqrt(share * (1 - share) / count + pull / (4 * count))
        return (share + pull / 2 + margin) / (1 + pull)

    return bound(-_z(risk)), min(bound(_z()), 1.0)


def of_mean(values: Sequence[float], risk: float = RISK) -> Bounds:
    """The lower bound allows for one more sample as far below the worst as that is below 1."""
    if len(values) < 2:
        return -1.0, 1.0
    mean, count = float(np.mean(values)), len(values)
    error = float(np.std(values, ddof=1)) / math.sqrt(count)
    unseen = 2 * (1 - min(values)) / count
    return mean - _z(risk) * error - unseen, min(mean + _z() * error, 1.0)


def by_jackknife(
    difference: Callable[[Array], float], count: int, reference: float, risk: float = RISK
) -> Bounds:
    """As `by_bootstrap`, for a metric that is too slow for it: a tenth is left out at a time."""
    from scipy.stats import t

    places, groups = np.arange(count), min(count, 10)
    if groups < 2:
        return 0.0, 1.0
    rests = [difference(places[places % groups != group]) for group in range(groups)]
    centre, error = difference(places), float(np.std(rests)) * math.sqrt(groups - 1)
    low, high = (centre + error * float(t.ppf(level, groups - 1)) for level in (risk, 1 - RISK))
    return reference + min(low, math.log(risk) * abs(reference) / count), reference + high


def by_bootstrap(
    difference: Callable[[Array], float], count: int, reference: float, risk: float = RISK
) -> Bounds:
    """`difference` is the engine's score minus FP32's, on the samples at the given positions."""
    rng = np.random.default_rng(0)
    differences = np.array([difference(rng.integers(0, count, count)) for _ in range(200)])
    # A resample may lack a class that the metric needs.
    usable = differences[np.isfinite(differences)]
    usable = usable if usable.size else np.array([difference(np.arange(count))])
    low, middle, high = map(float, np.quantile(usable, [RISK, 0.5, 1 - RISK]))
    low = middle + (low - middle) * _z(risk) / _z()  # too few resamples for a smaller quantile
    # No resample can show a loss that these samples happened to miss.
    return reference + min(low, math.log(risk) * abs(reference) / count), reference + high

"""What each change does to the time, from all the builds together. Most changes do nothing.

This is a linear regression with a spike-and-slab prior, fitted by expectation propagation: each
effect's prior is replaced by the normal distribution that gives the same posterior mean and
variance, given the stand-ins of all the others.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# An effect is drawn from one of these normal distributions. The first stands for none.
_VARIANCES = np.array([1e-4, 0.025, 0.1, 0.5])[:, None] ** 2
_ODDS = np.array([0.025, 0.012, 0.001])[:, None]  # of the others, until the builds say more
_ODDS_WEIGHT = 100  # in changes
_NOISE_WEIGHT = 8  # in builds
_ITERATIONS = 12
_DAMPING = 0.5
_LEAST_PRECISION = 0.3  # of a stand-in, as a share of the posterior's. It must stay positive
_DIGITS = 9  # so that the last bits of a sum do not order changes that were always built together


@dataclass(frozen=True)
class Effects:
    mean: Floats
    chance: Floats  # that there is an effect at all
    covariance: Floats
    noise: float  # the standard deviation of what the effects leave unexplained


def fit(has: Floats, times: Floats, plausibility: Floats, noise: float) -> Effects:
    """`has` says which build (row) made which change. `plausibility` scales each one's odds."""
    # Only differences between builds count, which spares a term for the base.
    has, times = has - has.mean(0), times - times.mean()
    odds, variance, eye = _ODDS, noise**2, np.eye(len(times))
    centre = np.zeros(len(plausibility))
    spread = plausibility * (odds * _VARIANCES[1:]).sum() + _VARIANCES[0]
    for _ in range(_ITERATIONS):
        inverse = np.linalg.inv((has * spread) @ has.T + variance * eye)
        weighted, surprise = inverse @ has, times - has @ centre
        seen = (has * weighted).sum(0)
        # What the builds say of each effect, without its own stand-in.
        rest = np.maximum(1 - spread * seen, 1e-9)
        precision, pull = seen / rest, (surprise @ weighted + seen * centre) / rest
        weights, mean, doubt = _posterior(precision, pull, odds * plausibility)
        wanted = 1 / np.maximum(1 / doubt - precision, _LEAST_PRECISION / doubt)
        spread += _DAMPING * (wanted - spread)
        centre += _DAMPING * (mean + wanted * (mean * precision - pull) - centre)

        found = weights[1:].sum(1, keepdims=True)
        odds = (found + _ODDS_WEIGHT * _ODDS) / (weights[0] @ plausibility + _ODDS_WEIGHT)
        squares = ((variance * inverse @ surprise) ** 2).sum() + _NOISE_WEIGHT * noise**2
        variance = squares / (variance * inverse.trace() - 1 + _NOISE_WEIGHT)
    scaled = has * spread
    inverse = np.linalg.inv(scaled @ has.T + variance * eye)
    covariance = np.diag(spread) - scaled.T @ inverse @ scaled
    chance = (1 - weights[0]).round(_DIGITS)
    return Effects(mean.round(_DIGITS), chance, covariance, round(float(variance**0.5), _DIGITS))


def _posterior(precision: Floats, pull: Floats, odds: Floats) -> tuple[Floats, Floats, Floats]:
    """For each effect: the chance of each distribution, and the mean and variance over them all."""
    widths = _VARIANCES / (1 + _VARIANCES * precision)
    logs = (np.log(widths / _VARIANCES) + pull**2 * widths) / 2
    logs[1:] += np.log(odds)
    weights = np.exp(logs - logs.max(0))
    weights /= weights.sum(0)
    width = (weights * widths).sum(0)
    mean = pull * width
    return weights, mean, width + (weights * (pull * widths - mean) ** 2).sum(0)

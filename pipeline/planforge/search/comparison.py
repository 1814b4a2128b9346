"""Telling a real gain from timing noise."""

import math
import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from planforge.runtime.manifest import Estimate

# A smaller gain is not worth leaving the backend's defaults for.
MIN_GAIN = 1.01
ROUNDS = 20  # enough to tell a 5% gain from 3% noise among a dozen rivals
_Rival = TypeVar("_Rival")
_Result = TypeVar("_Result")


def interleave(
    rivals: Sequence[_Rival],
    measure: Callable[[_Rival, int], _Result],
    seed: int = 0,
    rounds: Iterable[int] = range(ROUNDS),
) -> dict[_Rival, list[_Result]]:
    """Each rival's result in each round. Every round visits them in a new order."""
    shuffler, results = random.Random(seed), {rival: list[_Result]() for rival in rivals}
    for turn in rounds:
        for rival in shuffler.sample(rivals, len(rivals)):
            results[rival].append(measure(rival, turn))
    return results


def t_quantile(probability: float, degrees: int) -> float:
    """Student's t by its Cornish-Fisher expansion: within 1% from 5 degrees of freedom on."""
    z = statistics.NormalDist().inv_cdf(probability)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def speedup(before: Sequence[float], after: Sequence[float], tail: float = 0.025) -> Estimate:
    """From latencies measured in pairs, so that drift in the machine cancels."""
    logs = [math.log(old / new) for old, new in zip(before, after, strict=True)]
    mean = statistics.fmean(logs)
    margin = t_quantile(1 - tail, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return Estimate(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def clearly_faster(before: Sequence[float], after: Sequence[float], contenders: int) -> bool:
    """The risk of a false claim is shared among all the `contenders` that could make one."""
    estimate = speedup(before, after, tail=0.025 / contenders)
    return estimate.low > 1 and estimate.value >= MIN_GAIN

"""How much of the possible gain each search ships, on the simulated compiler."""

import math
import random
import statistics
from collections.abc import Iterator

from . import tuner
from .compiler import KNOBS, VARIANTS, Compiler, Variant

BUILDS = 70
_JITTER = 0.005  # of each timing in the playoff, on top of the build's own noise


def run(name: str, variant: Variant, seed: int, trials: int | None) -> tuple[float, int, int]:
    """The shipped route's share of the optimum's true gain, its idle knobs, and the builds."""
    compiler = Compiler(variant, seed)
    outcomes = tuner.search(name, compiler.space, seed, trials, compiler.build)
    chance = random.Random(seed)
    route = tuner.ship(compiler.space, outcomes, compiler.built_latency, _JITTER, chance)
    share = (1 - compiler.true_latency(route)) / (1 - compiler.optimum)
    return share, compiler.idle_knobs(route), len(outcomes)


def report(seeds: dict[str, range]) -> Iterator[str]:
    yield f"Simulated: {KNOBS} knobs. The share of the optimum's gain that ships, mean ± s.e.\n"
    titles = " | ".join(variant.title for variant in VARIANTS)
    yield f"| Search | Budget | Seeds | {titles} | Builds | Idle knobs |"
    yield "|---" * (5 + len(VARIANTS)) + "|"
    rows = [(name, BUILDS) for name in seeds]
    rows += [("auto", 16), ("auto", 35)]
    for name, trials in rows:
        if name not in seeds:
            continue
        runs = [[run(name, variant, seed, trials) for seed in seeds[name]] for variant in VARIANTS]
        cells = [_mean([share for share, _, _ in column]) for column in runs]
        _, idle, builds = zip(*runs[0], strict=True)
        cells += [f"{statistics.fmean(builds):.0f}", f"{statistics.median(idle):.0f}"]
        yield f"| `{name}` | {trials} | {len(seeds[name])} | {' | '.join(cells)} |"
    yield "\nBuilds (mean) and idle knobs in the shipped route (median) are for the standard case."


def _mean(shares: list[float]) -> str:
    error = statistics.stdev(shares) / math.sqrt(len(shares))
    return f"{statistics.fmean(shares):.1%} ± {100 * error:.1f}"

"""What an engine is timed on, and the one number that its timings come to."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planforge.data.batches import batching, resizing
from planforge.data.batches.layout import Layout
from planforge.data.sets.sample_file import SampleFile
from planforge.errors import ConfigError, PlanforgeError, choices
from planforge.io.frames import Arrays
from planforge.search.comparison import ROUNDS
from planforge.shapes.profile import Profile, tightest
from planforge.shapes.signature import Signature
from planforge.tuning.trials.settings import ObjectiveSettings

Timings = Sequence[tuple[int, float]]  # for each call, the position of its feed and milliseconds

_SAME_SHAPE_BATCHES = 2
_GLIMPSE = 4


@dataclass(frozen=True)
class Workload:
    feeds: list[Arrays]
    weights: list[float]
    metric: str
    is_mix: bool = False
    from_host: bool = False

    def everything(self) -> list[int]:
        return list(range(len(self.feeds)))

    def part(self, turn: int, affordable: float = math.inf) -> list[int]:
        """A few feeds that stand for all of them in one round of a comparison.

        There are more than `affordable` only if some would otherwise be in no round.
        """
        count = len(self.feeds)
        if self.is_mix or self.metric.startswith("p"):
            return self.everything()
        usual = count if count <= 2 * _GLIMPSE else _GLIMPSE
        size = min(usual, max(int(min(affordable, usual)), math.ceil(count / ROUNDS)))
        return [(turn * size + step) % count for step in range(size)]

    def latency(self, timings: Timings) -> float:
        by_feed: dict[int, list[float]] = {}
        for position, milliseconds in timings:
            by_feed.setdefault(position, []).append(milliseconds)
        if self.metric.startswith("p"):
            calls = sorted((ms, self.weights[p] / len(by_feed[p])) for p, ms in timings)
            below = np.cumsum([weight for _, weight in calls])
            return calls[int(np.searchsorted(below, below[-1] * float(self.metric[1:]) / 100))][0]
        typical = statistics.median if self.metric == "median" else statistics.fmean
        return statistics.fmean(map(typical, by_feed.values()), [self.weights[p] for p in by_feed])

    def noise(self, timings: Timings) -> float:
        """The relative spread of `latency` between the quarters of one measurement."""
        passes = len(timings) // len(self.feeds)
        step = max(passes // 4, 1) * len(self.feeds)
        parts = [
            self.latency(timings[at : at + step]) for at in range(0, len(timings) - step + 1, step)
        ]
        return statistics.stdev(parts) / statistics.fmean(parts) if len(parts) > 1 else 0.0

    @property
    def samples_per_call(self) -> float:
        sizes = (next((len(a) for a in feed.values() if a.ndim), 1) for feed in self.feeds)
        return statistics.fmean(sizes, self.weights)


def workload(
    samples: SampleFile,
    signature: Signature,
    profiles: Sequence[Profile],
    layout: Layout,
    objective: ObjectiveSettings,
    most: int,
    may_pack: bool,
) -> Workload:
    """The samples are in shuffled order, so the cost of changing shape is part of every timing.

    A packed engine's time depends on a batch's tokens, even where all batches have one shape.
    """
    from_host = objective.inputs == "host"
    if objective.mix:
        feeds = [
            _at_sizes(
                f"tune.objective.mix.{index}.dims", entry.dims, samples, signature, profiles, layout
            )
            for index, entry in enumerate(objective.mix)
        ]
        weights = [entry.weight for entry in objective.mix]
        return Workload(feeds, weights, objective.metric, True, from_host)
    feeds, sizes = [], set()
    for batch in itertools.islice(batching.batches(samples, profiles, layout, full=True), most):
        tokens = np.count_nonzero(batch.feed[layout.mask]) if may_pack and layout.mask else None
        sizes.add((tokens, *(array.shape for array in batch.feed.values())))
        if len(sizes) > 1 or len(feeds) < _SAME_SHAPE_BATCHES:
            feeds.append(batch.feed)
    return Workload(feeds, [1.0] * len(feeds), objective.metric, from_host=from_host)


def _at_sizes(
    key: str,
    sizes: dict[str, int],
    samples: SampleFile,
    signature: Signature,
    profiles: Sequence[Profile],
    layout: Layout,
) -> Arrays:
    known = {dim for spec in signature.inputs for dim in spec.dims if isinstance(dim, str)}
    for dim in sizes.keys() - known:
        raise ConfigError(key, sizes, f"the model has no dimension {dim!r}.", choices(dim, known))
    first = profiles[0]
    shapes = {
        spec.name: tuple(
            sizes.get(str(d), n)
            for d, n in zip(spec.dims, first.shapes[spec.name].opt, strict=True)
        )
        for spec in signature.inputs
    }
    values = {name: allowed.opt for name, allowed in first.values.items()}
    try:
        empty = {name: np.broadcast_to(0, shape) for name, shape in shapes.items()}
        tightest(
            profiles, empty | {name: np.reshape(v, shapes[name]) for name, v in values.items()}
        )
    except (PlanforgeError, ValueError) as error:
        raise ConfigError(key, sizes, str(error), "use sizes that a profile holds.") from None
    return resizing.derive(samples, shapes, values, layout, key).feed

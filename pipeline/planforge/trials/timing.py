"""What an engine is timed on, and the one number that its timings come to."""

import itertools
import statistics
from collections.abc import Sequence

from planforge.data import batching
from planforge.data.layout import Layout
from planforge.data.store import SampleFile
from planforge.frames import Arrays
from planforge.shapes.profile import Profile
from planforge.trials.settings import TimingSettings

_SAME_SHAPE_BATCHES = 2


def workload(
    samples: SampleFile, profiles: Sequence[Profile], layout: Layout, settings: TimingSettings
) -> list[Arrays]:
    """Real samples at each profile's `opt` batch size, in their own shuffled shapes."""
    batches = batching.batches(samples, profiles, layout, full=True)
    feeds = [batch.feed for batch in itertools.islice(batches, settings.batches)]
    shapes = {tuple(array.shape for array in feed.values()) for feed in feeds}
    return feeds if len(shapes) > 1 else feeds[:_SAME_SHAPE_BATCHES]


def latency(passes: Sequence[Sequence[float]]) -> float:
    """The mean over the batches of each batch's median time."""
    return statistics.fmean(statistics.median(times) for times in zip(*passes, strict=True))

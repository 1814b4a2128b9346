"""The search for a batch size and streams, and the batches that it times."""

import itertools
import random

import numpy as np
import pytest

from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from planforge.errors import PlanforgeError
from planforge.runtime.manifest import ServingPoint
from planforge.shapes.profile import Profile, Range
from planforge.tuning.serving import points
from planforge.tuning.serving.batch_sizes import Batcher, steps

SIZES, STREAMS = steps(512), steps(8)


def device(fixed_ms, row_ms, overlap):
    """Streams hide each other's fixed cost, and `overlap` of the rest."""

    def measure(batch, streams):
        each = fixed_ms / streams + batch * row_ms * (1 - overlap * (streams > 1))
        return ServingPoint(batch, streams, 1000 * batch / each, each * streams)

    return measure


def test_a_few_points_come_near_the_best_of_all():
    for rng in map(random.Random, range(200)):
        measure = device(
            10 ** rng.uniform(-1, 0.5), 10 ** rng.uniform(-2.5, 0), rng.uniform(0, 0.2)
        )
        limit = rng.choice([None, 5, 20, 100])
        tried = points.explore(measure, SIZES, STREAMS, limit)
        found = points.best(tried, limit)
        every = itertools.starmap(measure, itertools.product(SIZES, STREAMS))
        most = max(p.samples_per_second for p in every if points.is_within(p, limit))
        assert points.is_within(found, limit)
        assert found.samples_per_second > 0.97 * most
        assert len(tried) < len(SIZES) * len(STREAMS) / 2


def test_no_larger_batch_is_run_once_the_smallest_misses_the_limit():
    tried = points.explore(device(10, 1, 0), SIZES, STREAMS, 5)
    assert [point.where for point in tried] == [(1, 1)]


def test_of_two_points_that_are_about_as_fast_the_quicker_is_served():
    quick, slow = ServingPoint(64, 2, 1000, 5), ServingPoint(256, 4, 1005, 40)
    assert points.best([slow, quick], None) == quick


def samples(*widths):
    return [
        Sample({"x": np.full((1, width), index, np.float32)}, (Row(str(index)),), ("x",))
        for index, width in enumerate(widths)
    ]


def profile(name, batches, widths):
    (low, high), (short, long) = batches, widths
    return Profile(name, {"x": Range((low, short), (low, short), (high, long))})


def test_a_size_is_offered_only_if_every_sample_fits_a_profile_there():
    profiles = [profile("short", (1, 20), (1, 4)), profile("long", (2, 5), (1, 9))]
    assert Batcher(samples(4, 4), profiles, Layout()).sizes() == [*steps(4), 5, 6, 8, 12, 16, 20]
    assert Batcher(samples(4, 9), profiles, Layout()).sizes() == [2, 3, 4, 5]
    apart = [profile("short", (8, 8), (4, 4)), profiles[1]]
    with pytest.raises(PlanforgeError, match="share a batch size"):
        Batcher(samples(4, 9), [apart[0], profile("long", (2, 5), (9, 9))], Layout()).sizes()


def test_every_row_of_a_filled_batch_is_scored_as_the_sample_that_it_holds():
    batcher = Batcher(samples(4, 4, 4), [profile("main", (1, 8), (4, 4))], Layout())
    (batch,) = batcher.batches(8, skip=1)
    assert batch.feed["x"][:, 0].tolist() == [1, 2, 0, 1, 2, 0, 1, 2]
    assert [row.origin for row in batch.rows] == list("12012012")

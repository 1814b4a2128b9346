"""Sets, batches and corners."""

import numpy as np
import pytest

from planforge.data.batches import batching
from planforge.data.batches.corners import corners
from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from planforge.data.sets import split
from planforge.errors import PlanforgeError
from planforge.graph.reference import Reference
from planforge.shapes.profile import tightest
from planforge.shapes.settings import DimRange, ProfileSettings, resolve_profiles
from support import encoders, graphs
from support.variants import Calibrated


def sets_of(values, groups=None, seed=0):
    samples = [
        Sample({"x": np.array([[value]])}, (Row("", group=groups and str(groups[i])),))
        for i, value in enumerate(values)
    ]
    keys = [split.keys(sample, Layout()) for sample in samples]
    assigned = split.assign(keys, [1] * len(keys), seed, 128)
    return {position: name for name, positions in assigned.items() for position in positions}


def test_set_sizes():
    names = list(sets_of(range(2128)).values())
    assert names.count("calibration") == 128
    assert names.count("selection") == pytest.approx(800, abs=70)
    assert list(sets_of(range(100)).values()).count("calibration") == 25
    assert set(sets_of(range(3)).values()) == set(split.SETS)
    with pytest.raises(PlanforgeError, match="2 distinct samples"):
        sets_of([1, 2, 2, 1])


def test_adding_data_moves_few_samples_and_the_seed_moves_many():
    before, after, reseeded = (
        sets_of(range(1000)),
        sets_of(range(1050)),
        sets_of(range(1000), seed=1),
    )
    assert sum(before[i] != after[i] for i in before) < 20
    assert sum(before[i] != reseeded[i] for i in before) > 400


def test_duplicates_and_groups_stay_together():
    doubled = sets_of([*range(100), *range(100)])
    assert all(doubled[i] == doubled[i + 100] for i in range(100))
    grouped = sets_of(range(200), groups=[i // 5 for i in range(200)])
    assert all(grouped[i] == grouped[i - i % 5] for i in range(200))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return Calibrated(tmp_path_factory.mktemp("encoder"), graphs.transformer(), graphs.tokens(80))


def profiles_of(calibrated, **dims):
    return resolve_profiles({"main": ProfileSettings(dims=dims)}, calibrated.facts.signature)


def test_a_count_that_reads_padding_only_when_there_is_much_is_computed_again(tmp_path):
    proto = graphs.model(
        """g (int64[N,L] input_ids, int64[N,L] attention_mask) => (int64[N] y) {
            pads = Sub(one, attention_mask)  count = ReduceSum<keepdims=0>(pads, axis)
            many = Div(count, twenty)  words = ReduceMax<axes=[1], keepdims=0>(input_ids)
            y = Add(many, words)
        }""",
        one=1,
        twenty=20,
        axis=[1],
    )
    model = Calibrated(tmp_path, proto, encoders.texts(40, 8))
    layout, reference = model.samples.facts().layout, Reference(model.export.runnable)
    assert layout.composable
    for batch in batching.batches(model.samples.samples, profiles_of(model, N=4, L=64), layout):
        expected = batching.with_expected(batch, reference).expected
        np.testing.assert_array_equal(expected["y"], graphs.run(proto, batch.feed)["y"])


def test_stored_references_serve_padded_batches(encoder):
    layout = encoder.samples.facts().layout
    assert (layout.composable, layout.sequence_outputs) == (True, ("hidden",))
    batches = list(
        batching.batches(encoder.samples.samples, profiles_of(encoder, N=8, L=16), layout)
    )
    assert [len(batch.rows) for batch in batches] == [8, 8, 4]
    for batch in batches:
        real = batch.feed["attention_mask"] == 1
        assert real.shape == (8, 16)
        live = graphs.run(graphs.transformer(), batch.feed)["hidden"]
        np.testing.assert_allclose(batch.expected["hidden"][real], live[real], atol=1e-4)


def test_a_large_batch_copies_each_sample_once(encoder, monkeypatch):
    joined, concatenate = [], np.concatenate
    monkeypatch.setattr(np, "concatenate", lambda a: joined.append(len(a)) or concatenate(a))
    layout, profiles = encoder.samples.facts().layout, profiles_of(encoder, N=512, L=16)
    (batch,) = batching.batches(encoder.samples.samples, profiles, layout)
    assert joined.count(512) == len(batch.feed) + len(batch.expected)


def test_a_model_whose_rows_interact_gets_a_live_reference(tmp_path):
    text = "g (float[N,4] x) => (float[N,4] y) { m = ReduceMean<axes=[0]>(x)  y = Sub(x, m) }"
    model = Calibrated(tmp_path, graphs.model(text), {"x": graphs.normal(40, 4)})
    layout = model.samples.facts().layout
    batch = next(batching.batches(model.samples.samples, profiles_of(model, N=4), layout))
    expected = batching.with_expected(batch, Reference(model.export.graph)).expected["y"]
    np.testing.assert_allclose(expected, batch.feed["x"] - batch.feed["x"].mean(0), atol=1e-6)


def test_corners_have_distinct_rows_and_consistent_masks(encoder):
    profiles = profiles_of(encoder, N=DimRange(1, 4, 16), L=DimRange(2, 12, 40))
    layout, reference = encoder.samples.facts().layout, Reference(encoder.export.graph)
    derived = dict(corners(encoder.samples.samples, profiles, layout, reference))
    shapes = {name: batch.feed["input_ids"].shape for name, batch in derived.items()}
    assert shapes == {"main.min": (1, 2), "main.opt": (4, 12), "main.max": (16, 40)}
    ids, mask = derived["main.max"].feed.values()
    assert len(np.unique(ids, axis=0)) == 16
    assert ((ids != 0) == (mask == 1)).all()
    assert (np.diff(mask) <= 0).all()
    assert mask[0].all()
    assert not mask[1:, -1].any()


def test_the_tightest_profile_is_picked(encoder):
    written = {
        "wide": ProfileSettings(dims={"N": DimRange(1, 8, 64), "L": 8}),
        "narrow": ProfileSettings(dims={"N": DimRange(1, 1, 4), "L": 8}),
    }
    profiles = resolve_profiles(written, encoder.facts.signature)
    assert [tightest(profiles, graphs.tokens(n, 8)) for n in (1, 4, 5)] == [1, 1, 0]

"""Corners are valid inputs, and reach the ends of the profile."""

import numpy as np
import pytest

from planforge.data.batches.corners import corners
from planforge.data.batches.layout import Layout
from planforge.data.batches.resizing import derive
from planforge.data.sample import Row, Sample
from planforge.errors import ConfigError
from planforge.graph.reference import Reference
from planforge.shapes.settings import DimRange, ProfileSettings, resolve_profiles
from support import graphs, sized_models
from support.variants import exported

SIZES = ((2, 7), (3, 9), (2, 12), (3, 5), (2, 10))


def lengths(n, size):
    return np.array([size - 2, size, size - 1][:n])


def real(n, size):
    return np.arange(size) < lengths(n, size)[:, None]


def resized(make, shape, to=(4, 300), sizes=SIZES):
    """The input that `make` gives beside features of [n, size, 2], derived at another size."""
    feeds = ({"x": graphs.normal(n, size, 2), "y": make(n, size)} for n, size in sizes)
    samples = [Sample(feed, (Row(""),)) for feed in feeds]
    return derive(samples, {"x": (*to, 2), "y": shape}, {}, Layout(), "", guess=True).feed["y"]


@pytest.mark.parametrize(
    ("make", "first"),
    [
        (lambda n, s: np.tile(np.arange(s), (n, 1)), 0),
        (lambda n, s: np.tile(np.arange(s, dtype=np.float32), (n, 1)), 0),
        (lambda n, s: np.arange(s) * real(n, s), 0),
        (lambda n, s: np.where(real(n, s), np.arange(s) + 2, 1), 2),
        (lambda n, s: np.where(real(n, s)[:, ::-1], real(n, s)[:, ::-1].cumsum(1) - 1, 1), 0),
    ],
    ids=["plain", "float", "padded", "from two", "padded on the left"],
)
def test_positions_keep_counting(make, first):
    assert (resized(make, (4, 300)) == first + np.arange(300)).all()


def test_positions_count_along_whichever_axis():
    assert (resized(lambda n, s: np.arange(s), (300,)) == np.arange(300)).all()
    time_first = resized(lambda n, s: np.tile(np.arange(s), (n, 1)).T, (300, 4))
    assert (np.arange(300) == time_first.T).all()


@pytest.mark.parametrize("new", [1, 3])
def test_positions_go_on_from_the_cache(new):
    found = resized(lambda n, past: np.tile(past + np.arange(new), (n, 1)), (4, 5))
    assert (found == np.arange(300, 305)).all()


@pytest.mark.parametrize("size", [3, 300])
@pytest.mark.parametrize(
    ("make", "longest"),
    [
        (lengths, lambda size: size),
        (lambda n, s: lengths(n, s).astype(np.float32), lambda size: size),
        (lambda n, s: lengths(n, s) - 1, lambda size: size - 1),
    ],
    ids=["lengths", "float", "last index"],
)
def test_lengths_follow_their_features(make, longest, size):
    for n in (1, 4):
        found = resized(make, (n,), (n, size))
        assert found.max() == longest(size) and found.min() > 0


def test_lengths_follow_features_that_are_padded_to_one_size():
    found = resized(lambda n, s: np.array([14, 17]), (4,), sizes=[(2, 20)] * 3)
    assert found.tolist() == [300, 300, 210, 300]


def test_token_ids_are_only_repeated():
    found = resized(lambda n, s: np.random.default_rng(s).integers(0, 5, (n, s)), (4, 300))
    assert set(found.flat) == set(range(5))


def test_token_types_change_once():
    found = resized(lambda n, s: np.tile(np.arange(s) > 2, (n, 1)).astype(np.int64), (4, 300))
    assert (np.count_nonzero(np.diff(found), axis=1) == 1).all()


@pytest.mark.parametrize(("token", "padding"), [(0.0, -1e4), (False, True), (1, 0)])
@pytest.mark.parametrize("side", [1, -1])
def test_masks_of_any_convention_have_a_full_row_and_no_empty_one(token, padding, side):
    def make(n, size):
        return np.where(real(n, size)[:, ::side], token, padding)

    found = resized(make, (4, 300))[:, ::side] == token
    assert found[0].all() and not found.all() and (np.diff(found.astype(int)) <= 0).all()
    assert (resized(make, (4, 1), (4, 1)) == token).all()
    time_first = resized(lambda n, s: make(n, s).T, (300, 4)) == token
    assert time_first[:, 0].all() and time_first.any(axis=0).all()


def test_a_text_that_is_cut_keeps_its_closing_token():
    feed = {"ids": np.array([[101, 7, 8, 9, 102, 0]]), "mask": np.array([[1, 1, 1, 1, 1, 0]])}
    layout, shapes = Layout("mask", ("ids", "mask")), dict.fromkeys(feed, (2, 3))
    derived = derive([Sample(feed, (Row(""),))], shapes, {}, layout, "")
    assert derived.feed["ids"].tolist() == [[101, 7, 102]] * 2


def test_a_causal_mask_stays_causal():
    def make(n, size):
        return np.where(np.tri(size, dtype=bool) & real(n, size)[:, None, None], 0, -1e9)

    found = resized(make, (4, 1, 300, 300)) == 0
    assert (found[0, 0] == np.tri(300)).all() and not np.triu(found, 1).any()
    assert (resized(lambda n, s: np.tri(s), (300, 300)) == np.tri(300)).all()


def corner_shapes(folder, proto, feeds, **dims):
    signature, samples, reference = sized_models.opened(folder, proto, feeds)
    ranges = {dim: DimRange(*sizes) for dim, sizes in dims.items()}
    profiles = resolve_profiles({"main": ProfileSettings(dims=ranges | {"n": 1})}, signature)
    found = dict(corners(samples, profiles, Layout(), reference))
    assert not any(profiles[0].misfit(batch.feed) for batch in found.values())
    return {name: signature.sizes(batch.feed) for name, batch in found.items()}


def ends(found, dim):
    return min(s[dim] for s in found.values()), max(s[dim] for s in found.values())


@pytest.mark.parametrize(
    "feeds",
    [sized_models.STEPS, sized_models.STEPS[1:4], sized_models.STEPS[1:2]],
    ids=["prompts and steps", "steps only", "one shape"],
)
@pytest.mark.parametrize("slices_mask", [False, True])
def test_a_sum_of_sizes_is_kept_and_every_end_is_reached(tmp_path, feeds, slices_mask):
    dims = {"new": (1, 1, 64), "past": (0, 8, 99), "total": (4, 12, 100)}
    found = corner_shapes(tmp_path, sized_models.decoder(slices_mask), feeds, **dims)
    assert {dim: ends(found, dim) for dim in dims} == {d: (s[0], s[2]) for d, s in dims.items()}


def test_a_profile_that_holds_no_valid_input_is_refused(tmp_path):
    dims = {"new": (1, 1, 2), "past": (0, 8, 9), "total": (20, 30, 40)}
    with pytest.raises(ConfigError, match=r"profile.main at min"):
        corner_shapes(tmp_path, sized_models.decoder(), sized_models.STEPS, **dims)


def test_a_quotient_of_sizes_is_kept(tmp_path):
    dims = {"samples": (160, 3000, 48000), "frames": (2, 10, 400)}
    found = corner_shapes(tmp_path, sized_models.framer(), sized_models.CLIPS, **dims)
    assert (ends(found, "samples"), ends(found, "frames")) == ((320, 48000), (2, 300))


def test_each_size_reaches_its_max_beside_the_others_min(tmp_path):
    text = """g (float[n,a,4] x, float[n,b,4] z) => (float[n,1,4] y) {
        p = ReduceSum(x, one)  q = ReduceSum(z, one)  y = Div(p, q) }"""
    sizes = ((5, 9), (7, 4), (8, 8))
    feeds = [{"x": graphs.normal(1, a, 4), "z": graphs.normal(1, b, 4)} for a, b in sizes]
    found = corner_shapes(tmp_path, graphs.model(text, one=[1]), feeds, a=(2, 8, 50), b=(3, 8, 70))
    pairs = {(s["a"], s["b"]) for s in found.values()}
    assert pairs == {
        (2, 3),
        (8, 8),
        (50, 70),
        (50, 3),
        (2, 70),
    }


def test_sizes_stay_multiples(tmp_path):
    feeds = [{"x": graphs.normal(1, 1, 64, 128)}]
    found = corner_shapes(
        tmp_path, sized_models.hourglass(), feeds, h=(1, 64, 250), w=(40, 99, 200)
    )
    assert (ends(found, "h"), ends(found, "w")) == ((32, 224), (64, 192))


@pytest.mark.parametrize("seen", [(32, 64), (64,), (20, 21, 23)])
def test_a_profile_past_the_models_limit_is_refused(tmp_path, seen):
    """Samples of 32 and 64 tokens must not make 70 look like a size between two steps."""
    with pytest.raises(ConfigError, match=r"profile.main at max"):
        corner_shapes(tmp_path, sized_models.encoder(), sized_models.texts(1, seen), s=(1, 32, 70))


def test_ids_that_look_like_lengths_are_left_when_the_model_refuses(tmp_path):
    text = """g (float[n,s,4] x, int64[n] speaker) => (float[n,s,4] y) {
        voice = Gather(voices, speaker)
        y = Add(x, voice)
    }"""
    proto = graphs.model(text, voices=graphs.normal(10, 1, 4))
    feeds = [{"x": graphs.normal(1, 10, 4), "speaker": np.array([i])} for i in range(10)]
    assert ends(corner_shapes(tmp_path, proto, feeds, s=(1, 10, 99)), "s") == (1, 99)


@pytest.mark.parametrize(("flags", "switched"), [((0, 0), True), ((1, 1), True), ((0, 1), False)])
def test_a_flag_that_no_sample_changes_is_switched(tmp_path, flags, switched):
    text = """g (float[n,4] x, int64[n,1] mode) => (float[n,4] y) {
        on = Cast<to=9>(mode)  other = Neg(x)  y = Where(on, other, x) }"""
    export, x = exported(tmp_path, graphs.model(text)), graphs.normal(1, 4)
    samples = [Sample({"x": x, "mode": np.array([[flag]])}, (Row(""),)) for flag in flags]
    written = {"main": ProfileSettings(dims={"n": DimRange(1, 2, 4)})}
    profiles = resolve_profiles(written, export.facts().signature)
    found = dict(corners(samples, profiles, Layout(), Reference(export.runnable)))
    assert ("main.switched mode" in found) == switched
    if switched:
        np.testing.assert_array_equal(
            found["main.switched mode"].expected["y"], -found["main.opt"].expected["y"]
        )

"""Requests that share a batch. `release/test_triton_server.py` sends them through a server."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import planforge
from planforge.backends.protocol import DeviceFault
from planforge.runtime.joined_requests import Joiner
from planforge.runtime.verify import verify
from planforge.shapes.profile import Profile, Range
from planforge.shapes.signature import TensorSpec
from support import encoders, graphs
from support.encoders import texts

PACKED = Path(__file__).parents[1] / "compatibility/stored/v2/packed"
BOTH = ("input_ids", "attention_mask")


def joined(feeds, *ranges, run=lambda feed: {"y": feed["input_ids"] + 0.5}, **packing):
    """The outcomes, and the shape of each batch. Each range is the least and the largest shape."""
    manifest, shapes = verify(PACKED), []
    profiles = [Profile("p", dict.fromkeys(BOTH, Range(low, high, high))) for low, high in ranges]
    packed = replace(manifest.packing, **{"outputs": ("y",)} | packing)
    manifest = replace(manifest, packing=packed, profiles=profiles or manifest.profiles)
    joiner = Joiner(manifest, lambda feed: shapes.append(feed["input_ids"].shape) or run(feed))
    return joiner.outcomes(feeds), shapes


def assert_own(feeds, outcomes):
    for feed, found in zip(feeds, outcomes, strict=True):
        assert found["y"].tolist() == (feed["input_ids"] + 0.5).tolist()


@pytest.mark.filterwarnings("ignore:this release was validated on")
def test_one_call_of_the_engine_answers_requests_of_several_lengths():
    feeds = [texts(2, 5), texts(1, 12, side="left"), texts(3, 9)]
    with planforge.load(PACKED) as engine:
        outcomes, shapes = joined(feeds, run=engine.run, outputs=())
    assert shapes == [(6, 12)]
    for feed, found in zip(feeds, outcomes, strict=True):
        encoders.assert_close(found["y"], graphs.run(encoders.encoder("offset"), feed)["y"], feed)


def test_lengths_stay_apart_if_padding_could_change_a_result():
    feeds = [texts(1, 5), texts(2, 7), texts(3, 5)]
    outcomes, shapes = joined(feeds, extendable=False)
    assert shapes == [(4, 5), (2, 7)]
    assert_own(feeds, outcomes)


def test_every_batch_fits_a_profile():
    feeds = [texts(1, 20), *(texts(1, length) for length in (3, 2, 8, 5, 7)), texts(1, 30)]
    outcomes, shapes = joined(feeds, ((2, 4), (4, 8)), ((2, 24), (2, 32)))
    assert shapes == [(4, 7), (2, 24), (2, 30)]
    assert_own(feeds, outcomes)


def test_a_nan_does_not_reach_another_request():
    def run(feed):
        return {"y": feed["input_ids"] + (np.nan if (feed["input_ids"] < 0).any() else 0.5)}

    feeds = [texts(1, 4 + n) for n in range(5)]
    feeds[2]["input_ids"] *= -1
    outcomes, _ = joined(feeds, run=run)
    assert np.isnan(outcomes.pop(2)["y"]).all()
    assert_own(feeds[:2] + feeds[3:], outcomes)


def test_an_infinity_does_not_set_the_range_of_another_request_in_an_old_release():
    def run(feed):
        scale = np.abs(feed["x"]).max() / 127
        return {"y": np.nan_to_num(np.round(feed["x"] / scale) * scale)}

    x = TensorSpec("x", "float32", ("N", 2))
    manifest = replace(
        verify(PACKED),
        packing=None,
        gates=(),
        route={"activations": "dynamic"},
        inputs=(x,),
        profiles=(Profile("p", {"x": Range((1, 2), (8, 2), (8, 2))}),),
    )
    feeds = [{"x": np.float32([row])} for row in ([127, 3], [np.inf, 0], [5, 6])]
    with np.errstate(invalid="ignore"):
        first, _, last = Joiner(manifest, run).outcomes(feeds)
    assert (first["y"].tolist(), last["y"].tolist()) == ([[127, 3]], [[5, 6]])


def test_an_output_without_a_row_for_each_sample_is_not_shared_out():
    outcomes, _ = joined([texts(2, 4)] * 2, run=lambda feed: {"y": np.zeros((3, 4))})
    assert all("has 3 rows for a batch of 2" in str(error) for error in outcomes)


def test_a_failed_gpu_is_not_tried_again():
    def run(feed):
        raise DeviceFault("an illegal address")

    with pytest.raises(DeviceFault):
        joined([texts(1, 4)] * 2, run=run)

"""Another input than the mask may hide a whole text, and the model then reads its padding."""

import onnx
import pytest

from planforge.rewrites.packing.packed_region import Declined
from support import encoders
from support.encoders import encoder, examined

_HIDE = "hidden = Sub(one, seen)  mask = Mul(hidden, penalty)"
_KEYS = "wide = Unsqueeze(real, middle)"
_SHIFTED = """column_mask = Unsqueeze(real, at2)  chosen = Mul(column_mask, given)
    pads = Sub(one, chosen)  shift = Mul(pads, penalty)"""


def with_input(proto, *dims):
    proto.graph.input.append(onnx.helper.make_tensor_value_info("given", 1, dims))
    return proto


@pytest.mark.parametrize(
    ("dims", "edges"),
    [
        (("N", "S", "S"), "pairs = Identity(given)"),
        (("N", "S", 3), "other = Transpose<perm=[0,2,1]>(given)  pairs = MatMul(given, other)"),
        (("N",), "pairs = Unsqueeze(given, middle)"),
    ],
    ids=["edges", "groups", "whole texts"],
)
def test_a_second_mask_in_attention_is_declined(tmp_path, monkeypatch, dims, edges):
    both = f"{_KEYS}  {edges}  edges = Unsqueeze(pairs, at1)  seen = Mul(wide, edges)  {_HIDE}"
    monkeypatch.setitem(encoders.MASKS, "both", (both, encoders.MASKS["added"][1]))
    with pytest.raises(Declined, match="'attention_mask' and 'given' each reach a softmax"):
        examined(tmp_path, with_input(encoder(mask="both"), *dims))


@pytest.mark.parametrize(
    ("pooling", "why"),
    [
        ("y = ReduceMax<axes=[1], keepdims=0>(shifted)", "chooses tokens by another input"),
        (
            """shares = Softmax<axis=1>(shifted)  weighed = Mul(h2, shares)
            y = ReduceSum<keepdims=0>(weighed, at1)""",
            "each reach a softmax",
        ),
    ],
    ids=["maximum", "softmax"],
)
def test_a_head_that_pools_by_given_floats_is_declined(tmp_path, pooling, why):
    proto = encoder(head=f"{_SHIFTED}  shifted = Add(h2, shift)  {pooling}", penalty=-1e4)
    with pytest.raises(Declined, match=why):
        examined(tmp_path, with_input(proto, "N", "S", 1))


def test_features_of_a_whole_text_may_join_its_pooled_vector(tmp_path):
    proto = encoder(head="first = Gather<axis=1>(h2, nil)  y = Add(first, given)")
    assert examined(tmp_path, with_input(proto, "N", encoders.WIDTH)).kept == (0,)


def test_a_bias_for_pairs_of_tokens_is_declined_behind_weights_too(tmp_path, monkeypatch):
    bias = """last = Constant<value_ints=[3]>()  deep = Unsqueeze(given, last)
        slopes = Constant<value=float[1,2] {-1, -2}>()  each = MatMul(deep, slopes)
        biases = Transpose<perm=[0,3,1,2]>(each)"""
    make, _ = encoders.MASKS["added"]
    apply = "biased# = Add(scaled#, biases)  masked# = Add(biased#, mask)"
    monkeypatch.setitem(encoders.MASKS, "biased", (f"{make}  {bias}", apply))
    with pytest.raises(Declined, match="'given' has values for pairs of tokens"):
        examined(tmp_path, with_input(encoder(mask="biased"), "N", "S", "S"))


def test_rotary_positions_may_be_an_input(tmp_path, monkeypatch):
    angles = """last = Constant<value_ints=[1,3]>()  column = Unsqueeze(given, last)
        angles = Mul(column, rates)  cos = Cos(angles)  sin = Sin(angles)  h0 = Identity(words)"""
    monkeypatch.setitem(encoders.POSITIONS, "rotary", angles)
    assert "given" in examined(tmp_path, with_input(encoder("rotary"), "N", "S")).inputs


def test_a_temperature_is_no_mask(tmp_path):
    head = "first = Gather<axis=1>(h2, nil)  warm = Mul(first, given)  y = Softmax(warm)"
    assert examined(tmp_path, with_input(encoder(head=head), 1)).kept == (0,)

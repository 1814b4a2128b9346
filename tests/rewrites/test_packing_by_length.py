"""Models that act in another way at some lengths, which a few runs could miss."""

import pytest

from planforge.rewrites.packing.packed_region import Declined
from support import encoders, graphs
from support.encoders import encoder, examined, packed_run, texts

_COUNTS = "number = ReduceSum(attention_mask, at1)  wide_mask = Unsqueeze(real, at2)"
_CONDITIONS = {
    "nearly full": "edge = Constant<value_int=35>()  rare = Greater(number, edge)",
    "one length": "edge = Constant<value_int=23>()  rare = Equal(number, edge)",
}
_GATE = "wide_rare = Unsqueeze(rare, at2)  gate = Cast<to=1>(wide_rare)"
_SUM = "counted = Mul(h2, weights)  y = ReduceSum<keepdims=0>(counted, at1)"
_FIRST = "first = ArgMax<axis=1>(real)  end = Sub(length, unit)"
_PICK = "y = GatherND<batch_dims=1>(h2, place)"
_READS_PADDING = {
    "chosen weights": f"{_GATE}  weights = Where(wide_rare, one, wide_mask)  {_SUM}",
    "larger weights": f"{_GATE}  weights = Max(gate, wide_mask)  {_SUM}",
    "weights of the padding": f"""{_GATE}  pads = Sub(one, wide_mask)  some = Mul(pads, gate)
        weights = Add(wide_mask, some)  {_SUM}""",
    "chosen penalty": f"""{_GATE}  pads = Sub(one, wide_mask)  low = Mul(pads, penalty)
        shift = Where(wide_rare, zero, low)  shifted = Add(h2, shift)
        y = ReduceMax<axes=[1], keepdims=0>(shifted)""",
    "penalty on a whole text": f"""{_GATE}  shut = Sub(one, gate)  kept = Mul(wide_mask, shut)
        pads = Sub(one, kept)  is_pad = Cast<to=9>(pads)  logits = Where(is_pad, penalty, h2)
        weights = Softmax<axis=1>(logits)  {_SUM}""",
    "chosen index": f"""{_FIRST}  middle_place = Sub(end, unit)
        place = Where(rare, middle_place, first)  {_PICK}""",
    "shifted index": f"""{_FIRST}  back = Cast<to=7>(rare)  place = Sub(first, back)  {_PICK}""",
}


@pytest.mark.parametrize("condition", _CONDITIONS.values(), ids=_CONDITIONS)
@pytest.mark.parametrize("head", _READS_PADDING.values(), ids=_READS_PADDING)
def test_a_head_that_reads_padding_at_some_lengths_is_declined(tmp_path, head, condition):
    with pytest.raises(Declined, match="depends on the padding"):
        examined(tmp_path, encoder(head=f"{_COUNTS}  {condition}  {head}"))


_SAFE = {
    "weights over their sum": f"""total = ReduceSum(wide_mask, at1)  least = Max(total, quarter)
        weights = Div(wide_mask, least)  {_SUM}""",
    "weights by position": f"""steps = CumSum(wide_mask, unit)  weights = Mul(steps, wide_mask)
        {_SUM}""",
    "weights by length": f"""{_CONDITIONS["one length"]}  {_GATE}  factor = Add(gate, one)
        is_token = Greater(wide_mask, zero)  weights = Where(is_token, factor, zero)  {_SUM}""",
    "all but a prompt": f"""column = Unsqueeze(count, at1)  is_prompt = Less(column, unit)
        weights = Where(is_prompt, zero, wide_mask)  {_SUM}""",
    "a temperature by length": f"""is_pad = Less(wide_mask, one)  low = Where(is_pad, penalty, h2)
        total = ReduceSum(wide_mask, at1)  root = Sqrt(total)  logits = Div(low, root)
        weights = Softmax<axis=1>(logits)  {_SUM}""",
    "the token before the padding": f"""pads = Sub(one, real)  first_pad = ArgMax<axis=1>(pads)
        before = Sub(first_pad, unit)  place = Mod(before, length)  {_PICK}""",
    "the last token": f"""is_token = Greater(attention_mask, nil)  ones = Cast<to=7>(is_token)
        ranks = Mul(ones, count)  place = ArgMax<axis=1>(ranks)  {_PICK}""",
}


@pytest.mark.parametrize("head", _SAFE.values(), ids=_SAFE)
def test_a_head_whose_lengths_never_uncover_padding_is_packed_exactly(tmp_path, head):
    proto = encoder(head=f"{_COUNTS}  {head}")
    run = packed_run(tmp_path, proto)
    for feed in (texts(12, 40), texts(12, 40, side="left"), texts(12, 24, shortest=23)):
        encoders.assert_close(run(feed), graphs.run(proto, feed)["y"], feed)


def test_a_head_that_counts_on_right_padding_is_told_so(tmp_path):
    with pytest.raises(Declined, match="unless that is on the right"):
        examined(tmp_path, encoder(head=f"{_COUNTS}  place = Sub(number, unit)  {_PICK}"))


def test_layers_that_stop_masking_long_texts_are_declined(tmp_path):
    proto = encoder(mask="only short texts")
    with pytest.raises(Declined, match="depends on the padding"):
        examined(tmp_path, proto)


@pytest.mark.parametrize("bound", ["Max(length, edge#)", "Min(length, few#)"])
def test_more_padding_is_not_added_where_the_padded_length_counts(tmp_path, bound):
    scale = f"""edge# = Constant<value_int=32>()  few# = Constant<value_int=6>()
        bound# = {bound}  factor# = Cast<to=1>(bound#)  next# = Div(norm#, factor#)"""
    assert not examined(tmp_path, encoder(head="mean", between=scale)).extendable


@pytest.mark.parametrize("batch", [2, 3, 4])
@pytest.mark.parametrize(
    "kind",
    [{"mask": "only short texts"}, {"mask": "window", "head": "last"}],
    ids=["long texts unmasked", "window"],
)
def test_a_small_fixed_batch_is_declined_like_a_free_one(tmp_path, kind, batch):
    with pytest.raises(Declined, match="depends on the padding"):
        examined(tmp_path, encoder(dims=f"{batch},S", **kind))


@pytest.mark.parametrize("batch", [2, 3, 4])
def test_a_small_fixed_batch_is_packed_like_a_free_one(tmp_path, batch):
    proto = encoder(mask="window", dims=f"{batch},S")
    assert examined(tmp_path, proto).needs_first
    feed = texts(batch, 40)
    encoders.assert_close(packed_run(tmp_path, proto)(feed), graphs.run(proto, feed)["y"], feed)

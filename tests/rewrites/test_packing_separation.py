"""Attention that could weigh another text of the row is declined, however seldom it would."""

import numpy as np
import onnx
import pytest

from planforge.rewrites.packing.packed_region import Declined
from support import encoders, graphs
from support.encoders import encoder, examined, packed_run, texts

_OUTLIER = 0  # a word that neither `texts` nor the packing study uses
_SOFTMAX = "raw# = Softmax(masked#)"
_HIDE = "weights# = Where(all#, zero, open#)"
_GREATEST = "top# = ReduceMax<axes=[-1]>"


def _number(name, value):
    return f"{name}# = Constant<value_float={value:.9f}>()"


def with_attention(monkeypatch, lines):
    """`lines` make `weights#` from `scaled#` or `masked#`. `all#` is true at the padding."""
    plain = encoders._layer

    def layer(index, *rest):
        own = f"weights_{index} = Softmax(masked_{index})"
        return plain(index, *rest).replace(own, lines.replace("#", f"_{index}"))

    monkeypatch.setattr(encoders, "_layer", layer)
    return encoder(mask="filled", head="mean", penalty=-1e30)


_SELDOM = f"{_number('bar', 1e3)}  over# = Sub(scaled#, bar#)  rare# = Relu(over#)"
MIXING = {
    "a head that seldom fires": f"{_SOFTMAX}  {_SELDOM}  open# = Add(raw#, rare#)  {_HIDE}",
    "a floor": f"{_SOFTMAX}  {_number('floor', 1e-8)}  open# = Max(raw#, floor#)  {_HIDE}",
    "a clip with a floor": f"{_SOFTMAX}  {_number('low', 1e-8)}  open# = Clip(raw#, low#)  {_HIDE}",
    "an epsilon": f"{_SOFTMAX}  {_number('tiny', 1e-8)}  open# = Add(raw#, tiny#)  {_HIDE}",
    "a scale from every key": f"""{_SOFTMAX}  {_SELDOM}  shown# = Where(all#, zero, rare#)
        {_GREATEST}(shown#)  by# = Add(top#, one)  weights# = Div(raw#, by#)""",
    "a second hop": f"""{_SOFTMAX}  {_SELDOM}  hop# = MatMul(raw#, rare#)
        open# = Add(raw#, hop#)  {_HIDE}""",
    "a hop among the scores": f"""{_SELDOM}  shown# = Where(all#, zero, rare#)
        hop# = MatMul(shown#, shown#)  more# = Add(masked#, hop#)  weights# = Softmax(more#)""",
}
_RARE = f"{_number('bar', -1e3)}  rare# = Less(scaled#, bar#)"
_GATED = "both# = Add(masked#, gate#)  weights# = Softmax(both#)"
BY_CONTENT = {
    "low scores are dropped": f"""{_RARE}  kept# = Where(rare#, penalty, masked#)
        weights# = Softmax(kept#)""",
    "by a filled tensor": f"""{_RARE}  deep# = ConstantOfShape<value=float[1] {{-10000}}>(size#)
        kept# = Where(rare#, deep#, masked#)  weights# = Softmax(kept#)""",
    "a gate times the penalty": f"""{_RARE}  shut# = Cast<to=1>(rare#)
        gate# = Mul(shut#, penalty)  {_GATED}""",
    "the log of a gate": f"ajar# = Sigmoid(scaled#)  gate# = Log(ajar#)  {_GATED}",
}
APART = {
    "zeros of the weights' shape": f"""{_SOFTMAX}  none# = ConstantOfShape(size#)
        nan# = IsNaN(raw#)  kept# = Where(nan#, none#, raw#)
        high# = Greater(scaled#, zero)  weights# = Where(high#, kept#, none#)""",
    "two hops of weights": f"{_SOFTMAX}  weights# = MatMul(raw#, raw#)",
    "the greatest score is subtracted": f"""{_GREATEST}(masked#)  low# = Sub(masked#, top#)
        weights# = Softmax(low#)""",
    "it is subtracted before the mask": f"""{_GREATEST}(masked#)  low# = Sub(scaled#, top#)
        again# = Where(all#, penalty, low#)  weights# = Softmax(again#)""",
    "masked twice": f"open# = Softmax(masked#)  {_HIDE}",
    "normalized again": f"""{_SOFTMAX}  square# = Mul(raw#, raw#)
        last# = Constant<value_ints=[-1]>()  total# = ReduceSum(square#, last#)
        weights# = Div(square#, total#)""",
    "a clipped softmax": f"""{_SOFTMAX}  {_number("cut", 0.01)}  less# = Sub(raw#, cut#)
        weights# = Clip(less#, zero, one)""",
    "gated by the scores": f"{_SOFTMAX}  gate# = Sigmoid(scaled#)  weights# = Mul(gate#, raw#)",
    "heads that talk": f"""{_SOFTMAX}  by_key# = Transpose<perm=[0,2,3,1]>(raw#)
        mix# = Constant<value=float[2,2] {{0.5, 0.25, -0.5, 1}}>()  talk# = MatMul(by_key#, mix#)
        weights# = Transpose<perm=[0,3,1,2]>(talk#)""",
    "quantized weights": f"""{_SOFTMAX}  {_number("step", 1e-9)}
        point# = Constant<value=int8 {{-128}}>()  whole# = QuantizeLinear(raw#, step#, point#)
        capped# = DequantizeLinear(whole#, step#, point#)  weights# = Add(raw#, capped#)""",
}


@pytest.mark.parametrize("kind", MIXING)
def test_attention_that_could_mix_texts_is_declined(tmp_path, monkeypatch, kind):
    with pytest.raises(Declined, match="could mix the texts of a row"):
        examined(tmp_path, with_attention(monkeypatch, MIXING[kind]))


@pytest.mark.parametrize("kind", BY_CONTENT)
def test_a_mask_that_could_hide_a_whole_text_is_declined(tmp_path, monkeypatch, kind):
    with pytest.raises(Declined, match="masks keys by the text's content"):
        examined(tmp_path, with_attention(monkeypatch, BY_CONTENT[kind]))


@pytest.mark.parametrize("kind", APART)
def test_an_outlier_in_one_text_moves_no_other(tmp_path, monkeypatch, kind):
    proto = with_attention(monkeypatch, APART[kind])
    vocabulary = next(tensor for tensor in proto.graph.initializer if tensor.name == "vocabulary")
    words = onnx.numpy_helper.to_array(vocabulary).copy()
    words[_OUTLIER] *= 1e8
    vocabulary.CopyFrom(onnx.numpy_helper.from_array(words, "vocabulary"))
    run = packed_run(tmp_path, proto)
    for spoilt in range(6):
        feed, others = texts(6, 20, shortest=2), np.arange(6) != spoilt
        feed["input_ids"][spoilt, 1] = _OUTLIER
        expected = graphs.run(proto, feed)["y"]
        np.testing.assert_allclose(run(feed)[others], expected[others], atol=2e-5)

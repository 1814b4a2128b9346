"""The gates leave a position out only if it is padding beyond doubt."""

from dataclasses import replace

import numpy as np
import pytest

from planforge.data.batches import layout_probing
from planforge.data.batches.layout import Layout, checked_mask, find_mask
from planforge.data.sample import Row, Sample
from planforge.errors import ConfigError
from support import graphs, sized_models

KEEP = "kept = Cast<to=1>(attention_mask)"
INVERT = "hide = Cast<to=9>(attention_mask)  shown = Not(hide)  kept = Cast<to=1>(shown)"
BLANKS = "y = Mul(x, column)"
POOLS = "own = Mul(x, column)  sum = ReduceSum(own, one)  y = Add(x, sum)"
CAUSAL = "own = Mul(x, column)  sum = CumSum(own, axis)  y = Add(x, sum)"
LEAKS = "sum = ReduceSum(x, one)  y = Add(sum, column)"
SELECTS = "y = Add(x, column)"
REAL = np.arange(6) < np.array([[3], [5]])


def probed(folder, reading, body, mask, wanted="auto"):
    kind = {"f": "float", "b": "bool", "i": "int64"}[mask.dtype.kind]
    text = f"""g (float[n,6,4] x, {kind}[n,6] attention_mask) => (float[n,6,4] y) {{
        {reading}  column = Unsqueeze(kept, last)  {body} }}"""
    proto = graphs.model(text, last=[-1], one=[1], axis=1)
    feed = {"x": graphs.normal(2, 6, 4), "attention_mask": mask}
    signature, samples, reference = sized_models.opened(folder, proto, [feed])
    samples = [replace(s, expected=reference.run(s.feed, "")) for s in samples]
    layout = find_mask(wanted, signature, samples[0])
    return layout_probing.probe(layout, samples, signature, reference)


@pytest.mark.parametrize("body", [BLANKS, POOLS, CAUSAL])
@pytest.mark.parametrize("mask", [REAL, REAL[:, ::-1].astype(np.int64), np.ones((2, 6), "f")])
def test_padding_that_the_model_ignores_is_left_out(tmp_path, body, mask):
    assert probed(tmp_path, KEEP, body, mask).sequence_outputs == ("y",)


@pytest.mark.parametrize("body", [LEAKS, SELECTS])
def test_positions_that_the_model_does_not_ignore_are_compared(tmp_path, body):
    assert probed(tmp_path, KEEP, body, REAL).sequence_outputs == ()


def test_gaps_between_tokens_are_compared(tmp_path):
    assert probed(tmp_path, KEEP, POOLS, REAL & (np.arange(6) != 1)).sequence_outputs == ()


@pytest.mark.parametrize("body", [BLANKS, POOLS, CAUSAL])
@pytest.mark.parametrize("mask", [~REAL, ~REAL[:, ::-1], np.where(REAL, 0, -1e4).astype("f")])
def test_a_mask_of_another_convention_is_an_ordinary_input(tmp_path, body, mask):
    layout = probed(tmp_path, INVERT, body, mask)
    assert (layout.mask, layout.sequence_outputs) == (None, ())
    with pytest.raises(ConfigError, match=r"data.mask.*must be 1 on tokens"):
        probed(tmp_path, INVERT, body, mask, "attention_mask")


@pytest.mark.parametrize(("filled", "outputs"), [(REAL, ("hidden",)), (~REAL, ())])
def test_with_saved_outputs_the_filler_shows_the_padding(tmp_path, filled, outputs):
    feed = {"input_ids": np.arange(1, 13).reshape(2, 6) * filled, "attention_mask": REAL * 1}
    feed["hidden"] = np.ones((2, 6, 64))
    feeds = [feed, {name: np.concatenate([a, a[:, -1:]], 1) for name, a in feed.items()}]
    signature, samples, _ = sized_models.opened(tmp_path, graphs.transformer(), feeds)
    layout = layout_probing.assume(find_mask("auto", signature, samples[0]), samples, signature)
    assert layout.sequence_outputs == outputs


def test_a_decoders_new_tokens_are_not_padded_with_its_mask():
    feeds = [sized_models.step(0, 4), sized_models.step(4, 1)]
    layout = checked_mask(Layout("mask", ("x", "mask")), [Sample(f, (Row(""),)) for f in feeds])
    assert layout.padded == ("mask",)

"""Exporters' spellings at which inference loses a size, and the rewrites must find it again."""

from collections import Counter

import numpy as np
import pytest

from planforge.graph import files
from planforge.graph.input_sizes import InputSizes
from planforge.precision.quantization import blocks
from planforge.rewrites import registry
from support import graphs
from support.variants import CUDA, exported

FUSING = ("lean_shapes", "fold_invariants", "plain_attention", "fused_attention")
_SWAP = "Transpose<perm=[0,2,1,3]>"


def rewritten(folder, proto, names=FUSING, shapes=((1, 6, 8), (3, 6, 8))):
    """The ops that are left. Checks the outputs at each of the input's `shapes`."""
    model = files.load(exported(folder, proto).graph)
    for rewrite in registry.chosen(dict.fromkeys(names, "on"), CUDA, {}):
        model = rewrite(model).model
    files.save(model, folder / "variant")
    for shape in shapes:
        feed = {"x": graphs.normal(*shape)}
        found, expected = (graphs.run(g, feed)["y"] for g in (folder / "variant/model.onnx", proto))
        np.testing.assert_allclose(found, expected, 2e-5, 2e-5, strict=True)
    return Counter(node.op_type for node in model.graph)


def attention(
    asked="asked = Identity(x)",
    q="q = Identity(heads)",
    masked="masked = Identity(scores)",
    length=6,
    **weights,
):
    """Each text makes the tensor of its name. The queries' number of heads is written as -1."""
    return graphs.model(
        f"""g (float[N,{length},8] x) => (float[N,2,{length},4] y) {{
            dims = Shape(x)  leading = Slice(dims, zeros, twos)  n = Slice(dims, zeros, ones)
            {asked}  target = Concat<axis=0>(leading, by_head)  cut = Reshape(asked, target)
            heads = {_SWAP}(cut)  {q}
            plain = Reshape(x, fixed_heads)  v = {_SWAP}(plain)  k = Transpose<perm=[0,1,3,2]>(v)
            scores = MatMul(q, k)  {masked}  weights = Softmax(masked)  y = MatMul(weights, v)
        }}""",
        by_head=[-1, 4],
        fixed_heads=[0, 0, 2, 4],
        zeros=[0],
        ones=[1],
        twos=[2],
        **weights,
    )


def resized_mask():
    """DETR's position encoding, summed up from a mask of ones at the features' size."""
    before = """grid = Concat<axis=0>(ones, n, image)  mask = Expand(one, grid)
        own = Shape(mask)  kept = Slice(own, zeros, twos)  smaller = Concat<axis=0>(kept, features)
        small = Resize(mask, , , smaller)  rows = Gather(small, first)  ramp = CumSum(rows, second)
        wave = Sin(ramp)  asked = Add(x, wave)"""
    return attention(before, image=[12, 16], features=[6, 8], one=1.0, first=0, second=1)


def test_positions_from_a_resized_mask_are_stored_and_attention_fuses(tmp_path):
    ops = rewritten(tmp_path, resized_mask())
    assert ops["MultiHeadAttention"] == 1 and not ops.keys() & {"Resize", "CumSum", "Sin"}
    assert "fold_invariants" in exported(tmp_path, resized_mask()).facts().traits


def test_attention_whose_heads_inference_lost_is_a_block_for_int8(tmp_path):
    assert len(blocks.find(files.load(exported(tmp_path, resized_mask()).graph))) == 1


@pytest.mark.parametrize("name", ["lean_shapes", "fold_invariants"])
def test_a_rewrite_that_is_off_does_not_help_the_other(tmp_path, name):
    assert rewritten(tmp_path, resized_mask(), [name])["CumSum"] == 1


def test_attention_fuses_on_queries_that_are_tiled_over_the_batch(tmp_path):
    before = "times = Concat<axis=0>(n, ones, ones)  asked = Tile(learned, times)"
    ops = rewritten(tmp_path, attention(before, learned=graphs.normal(1, 6, 8)))
    assert ops["MultiHeadAttention"] == 1


def test_attention_fuses_after_a_rotation_by_half_a_head(tmp_path):
    before = """own = Shape(heads)  width = Gather(own, last)  half = Div(width, two)
        middle = Unsqueeze(half, zeros)
        low = Slice(heads, zeros, middle, threes)  high = Slice(heads, middle, far, threes)
        negated = Neg(high)  other = Concat<axis=-1>(negated, low)  q = Add(heads, other)"""
    proto = attention(q=before, length="S", last=3, two=2, threes=[3], far=[2**63 - 1])
    ops = rewritten(tmp_path, proto, shapes=((1, 1, 8), (3, 5, 8)))
    assert ops["MultiHeadAttention"] == 1 and "Div" not in ops


@pytest.mark.parametrize("inner", ["scores, bias", "bias, scores"])
@pytest.mark.parametrize("outer", ["biased, mask", "mask, biased"])
def test_attention_fuses_with_a_bias_of_positions_beside_its_mask(tmp_path, inner, outer):
    scores = f"""peaks = ReduceMax<axes=[2], keepdims=0>(x)  real = Greater(peaks, one)
        row = Where(real, zero, penalty)  mask = Unsqueeze(row, middle)
        biased = Add({inner})  masked = Add({outer})"""
    numbers = {"one": 1.0, "zero": 0.0, "penalty": np.finfo(np.float32).min, "middle": [1, 2]}
    proto = attention(masked=scores, bias=graphs.normal(1, 2, 6, 6), **numbers)
    assert rewritten(tmp_path, proto)["MultiHeadAttention"] == 1


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("corners", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize(("size", "is_exact"), [([12, 2], True), ([9, 1], True), ([7, 8], False)])
def test_a_resize_needs_no_batch_size_if_its_factors_are_exact(
    tmp_path, mode, corners, size, is_exact
):
    proto = graphs.model(
        f"""g (float[N,2,6,8] x) => (float[N,2,H,W] y) {{
            kept = Shape<end=2>(x)  target = Concat<axis=0>(kept, size)
            y = Resize<mode="{mode}", coordinate_transformation_mode="{corners}">(x, , , target)
        }}""",
        size=size,
    )
    ops = rewritten(tmp_path, proto, shapes=((1, 2, 6, 8), (3, 2, 6, 8)))
    assert ("Shape" not in ops) == is_exact


def test_a_size_that_follows_from_a_dynamic_one_is_not_stored(tmp_path):
    proto = graphs.model(
        """g (float[N,S,8] x) => (float[N,T,8] y) {
            dims = Shape(x)  length = Gather(dims, ones)  half = Div(length, twos)
            y = Slice(x, half, length, ones)
        }""",
        ones=[1],
        twos=[2],
    )
    assert rewritten(tmp_path, proto, shapes=((1, 2, 8), (2, 9, 8)))["Div"] == 1


@pytest.mark.parametrize(("heads", "is_length"), [(2, True), (1, False)])
def test_a_length_that_is_written_as_minus_one_is_found(tmp_path, heads, is_length):
    proto = graphs.model(
        """g (float[N,S,8] x) => (float[N,T,H,4] y) {
            n = Shape<end=1>(x)  target = Concat<axis=0>(n, by_head)  cut = Reshape(x, target)
            y = Relu(cut)
        }""",
        by_head=[-1, heads, 4],
    )
    model = files.load(exported(tmp_path, proto).graph)
    sizes, cut = InputSizes(model), model.graph.outputs[0].producer().inputs[0]
    assert (sizes.of(cut)[1] == sizes.of(model.graph.inputs[0])[1]) == is_length
    rewritten(tmp_path, proto, shapes=((1, 1, 8), (3, 5, 8)))

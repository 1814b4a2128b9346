"""Small text encoders, spelt as exporters spell them, with each kind of position, mask and head."""

import functools

import numpy as np
import onnx_ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from planforge.backends.local_tools import PlainSession
from planforge.backends.packer import Packer, extended
from planforge.graph import files
from planforge.rewrites.packing.pack_tokens import PackTokens
from planforge.shapes.settings import DimRange, ProfileSettings, resolve_profiles
from support.graphs import model, normal
from support.variants import exported

WIDTH, HEADS, WORDS, LONGEST, PAD = 32, 2, 50, 64, 1
PROFILES = {"main": ProfileSettings(dims={"N": DimRange(1, 8, 12), "S": DimRange(2, 20, 40)})}
_SWAP = "Transpose<perm=[0,2,1,3]>"
_COUNT = "count = Range(nil, length, unit)"
_AS_IS = "h0 = Identity(words)"
POSITIONS = {
    "learned": f"{_COUNT} placed = Gather(table, count)  h0 = Add(words, placed)",
    "offset": """pad = Equal(input_ids, unit)  word = Not(pad)  ones = Cast<to=7>(word)
        sums = CumSum(ones, unit)  count = Mul(sums, ones)
        placed = Gather(table, count)  h0 = Add(words, placed)""",
    "rotary": f"""{_COUNT} steps = Cast<to=1>(count)  column = Unsqueeze(steps, at1)
        angles = Mul(column, rates)  cos = Cos(angles)  sin = Sin(angles)  {_AS_IS}""",
    "relative": f"""{_COUNT} column = Unsqueeze(count, at1)  apart = Sub(count, column)
        biases = Gather(by_distance, apart)
        relative = Transpose<perm=[2,0,1]>(biases)  {_AS_IS}""",
}
_COLUMNS = "flags = Cast<to=9>(attention_mask)  columns = Unsqueeze(flags, middle)"
_ADDED = "masked# = Add(scaled#, mask)"
# What makes the mask, and what applies it in a layer.
MASKS = {
    "added": (
        "wide = Unsqueeze(real, middle)  hidden = Sub(one, wide)  mask = Mul(hidden, penalty)",
        _ADDED,
    ),
    "filled": (
        "pads = Equal(attention_mask, nil)  columns = Unsqueeze(pads, middle)",
        "size# = Shape(scaled#)  all# = Expand(columns, size#)"
        "  masked# = Where(all#, penalty, scaled#)",
    ),
    "window": (
        f"""{_COLUMNS}  keys = Range(nil, length, unit)  queries = Unsqueeze(keys, at1)
        distance = Sub(keys, queries)  far = Abs(distance)  near = Less(far, window)
        keep = And(near, columns)  mask = Where(keep, zero, penalty)""",
        _ADDED,
    ),
    "only short texts": (
        """tokens = ReduceSum(attention_mask, at1)  most = Constant<value_int=35>()
        is_short = Less(tokens, most)  shown = Where(is_short, real, one)
        wide = Unsqueeze(shown, middle)  hidden = Sub(one, wide)  mask = Mul(hidden, penalty)""",
        _ADDED,
    ),
}
_MEAN = "column_mask = Unsqueeze(real, at2)  counted = Mul(h2, column_mask)"
_CLASSES = "pooled = MatMul(picked, w_head)  y = Tanh(pooled)"
HEAD_KINDS = {
    "first": f"picked = Gather<axis=1>(h2, nil)  {_CLASSES}",
    "last": f"picked = Gather<axis=1>(h2, minus)  {_CLASSES}",
    "mean": f"""{_MEAN}  sum = ReduceSum<keepdims=0>(counted, at1)  number = ReduceSum(real, at1)
        picked = Div(sum, number)  {_CLASSES}""",
    "tokens": "y = MatMul(h2, w_head)",
}
RUNNING_SUM = "total# = CumSum(norm#, unit)  next# = Add(norm#, total#)"
UNMASKED_MEAN = f"picked = ReduceMean<axes=[1], keepdims=0>(h2)  {_CLASSES}"


def _layer(index, positions, apply_mask, between):
    lines = [
        f"{p}a# = MatMul(h{index}, w{p}#)  {p}b# = Add({p}a#, bias)"
        f"  {p}c# = Reshape({p}b#, by_head)  {p}# = {_SWAP}({p}c#)"
        for p in "qkv"
    ]
    for p in "qk":
        lines.append(
            f"""{p}l#, {p}r# = Split<axis=-1>({p}#)  {p}n# = Neg({p}r#)
            {p}t# = Concat<axis=-1>({p}n#, {p}l#)  {p}x# = Mul({p}#, cos)  {p}y# = Mul({p}t#, sin)
            {p}z# = Add({p}x#, {p}y#)"""
            if positions == "rotary"
            else f"{p}z# = Identity({p}#)"
        )
    scale = "Add(small#, relative)" if positions == "relative" else "Identity(small#)"
    text = f"""{" ".join(lines)}  turned# = Transpose<perm=[0,1,3,2]>(kz#)
        scores# = MatMul(qz#, turned#)  small# = Mul(scores#, quarter)  scaled# = {scale}
        {apply_mask}  weights# = Softmax(masked#)  mixed# = MatMul(weights#, v#)
        back# = {_SWAP}(mixed#)  joined# = Reshape(back#, whole)  out# = MatMul(joined#, wo#)
        sum# = Add(out#, h{index})  norm# = LayerNormalization(sum#, gain, bias)
        {between}  h{index + 1} = Identity(next#)"""
    return text.replace("#", f"_{index}")


def encoder(
    positions="learned",
    mask="added",
    head="first",
    dims="N,S",
    penalty=None,
    between="next# = Identity(norm#)",
    has_tokens=False,
    also=None,
):
    """Two layers. `head` may also be the text of one, and `between` follows each layer.

    `also` names a second output, of one vector for each text.
    """
    make_mask, apply_mask = MASKS[mask]
    output = (
        f"{dims},{WIDTH}" if has_tokens or head == "tokens" else f"{dims.split(',')[0]},{WIDTH}"
    )
    outputs = f"float[{output}] y" + f", float[N,{WIDTH}] {also}" * bool(also)
    proto = model(
        f"""g (int64[{dims}] input_ids, int64[{dims}] attention_mask) => ({outputs}) {{
            sizes = Shape(input_ids)  length = Gather(sizes, unit)
            by_head = Concat<axis=0>(sizes, head_sizes)  whole = Concat<axis=0>(sizes, width)
            real = Cast<to=1>(attention_mask)  words = Gather(vocabulary, input_ids)
            {POSITIONS[positions]}  {make_mask}
            {" ".join(_layer(index, positions, apply_mask, between) for index in range(2))}
            {HEAD_KINDS.get(head, head)}
        }}""",
        **{
            f"w{p}_{layer}": normal(WIDTH, WIDTH, seed=4 * layer + i, scale=0.2)
            for i, p in enumerate("qkvo")
            for layer in range(2)
        },
        w_head=normal(WIDTH, WIDTH, seed=9, scale=0.1),
        vocabulary=normal(WORDS, WIDTH),
        table=normal(LONGEST + 1, WIDTH),
        by_distance=normal(2 * LONGEST, HEADS),
        rates=np.tile(0.5 ** np.arange(WIDTH // HEADS // 2), 2),
        bias=normal(WIDTH, scale=0.1),
        gain=np.ones(WIDTH),
        head_sizes=[HEADS, WIDTH // HEADS],
        width=[WIDTH],
        middle=[1, 2],
        at1=[1],
        at2=[2],
        nil=0,
        unit=1,
        minus=-1,
        window=16,
        zero=0.0,
        one=1.0,
        quarter=0.25,
        penalty=np.finfo(np.float32).min if penalty is None else penalty,
    )
    return onnx_ir.to_proto(RemoveUnusedNodesPass()(onnx_ir.from_proto(proto)).model)


def texts(count, length, seed=0, side="right", shortest=1):
    """Most are short. `side` says where the padding is: right, left or anywhere."""
    rng = np.random.default_rng([seed, count, length])
    lengths = np.maximum(np.ceil(length * rng.random((count, 1)) ** 2), shortest)
    mask = np.arange(length) < lengths
    mask = {"right": mask, "left": mask[:, ::-1], "anywhere": rng.permuted(mask, axis=1)}[side]
    ids = np.where(mask, rng.integers(2, WORDS, mask.shape), PAD)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def run_packed(run, packing, feed, few_shapes=False):
    """`y` from a packed graph, called as the loader calls it."""
    packer, mask = Packer(packing, few_shapes), feed[packing.mask]
    length = packer.length(mask.shape[1], LONGEST)
    longer = {name: extended(feed[name], length) for name in packing.inputs}
    y = run(feed | longer | packer.pack(mask, length))["y"]
    return y[:, : mask.shape[1]] if packing.outputs else y


def examined(folder, proto):
    return _studied(folder, proto)[0].packing


def _studied(folder, proto):
    export = exported(folder, proto)
    model, signature = files.load(export.graph), export.facts().signature
    free = {d: r for d, r in PROFILES["main"].dims.items() if d in signature.inputs[0].dims}
    profiles = resolve_profiles({"main": ProfileSettings(dims=free)}, signature)
    return PackTokens().examine(model, profiles), model


def packed_run(folder, proto):
    study, model = _studied(folder, proto)
    files.save(PackTokens(study=study)(model).model, folder / "packed")
    run = PlainSession(folder / "packed/model.onnx").run
    return functools.partial(run_packed, run, study.packing)


def assert_close(found, expected, feed, tolerance=2e-5):
    """Apart from the padding of an output for each token."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    real = feed["attention_mask"] != 0 if expected.ndim == 3 else ...
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found[real], expected[real], tolerance, tolerance)

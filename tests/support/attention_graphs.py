"""Attention and vision transformers, spelt as today's PyTorch exports them."""

import numpy as np

from support.graphs import model, normal

WIDTH, HEADS = 64, 2
SEPARATE = "".join(
    f"""
    {p}_product = MatMul(tokens, w{p})
    {p}_biased = Add({p}_product, b{p})
    {p}_split = Reshape({p}_biased, by_head)
    {p} = Transpose<perm=[0,2,1,3]>({p}_split)"""
    for p in "qkv"
)
_ONE_LAYER = """
    product = MatMul(tokens, wqkv)
    biased = Add(product, bqkv)
    parts = Reshape(biased, in_three)
    stack = Transpose<perm=[2,0,3,1,4]>(parts)
"""
_SQUEEZES = " ".join(f"{p} = Squeeze({p}_part, at0)" for p in "qkv")
_GATHERS = "q = Gather(stack, two) k = Gather(stack, nil) v = Gather(stack, unit)"
_SLICES = " ".join(f"{p}_part = Slice(stack, at{i}, at{i + 1}, at0)" for i, p in enumerate("qkv"))
PROJECTIONS = {
    "separate": SEPARATE,
    "gathered": f"{_ONE_LAYER} {_GATHERS}",
    "split": f"{_ONE_LAYER} v_part, q_part, k_part = Split(stack) {_SQUEEZES}",
    "sliced": f"{_ONE_LAYER} {_SLICES} {_SQUEEZES}",
}
TURN_KEYS = "keys = Transpose<perm=[0,1,3,2]>(k)"
TURN_MERGED_KEYS = """
    merged_keys = Reshape(k, merged)
    turned = Transpose<perm=[0,2,1]>(merged_keys)
    batch = Shape<end=1>(k)
    apart = Concat<axis=0>(batch, turned_sizes)
    keys = Reshape(turned, apart)
"""
NAN_GUARD = """
    raw = Softmax(masked)
    undefined = IsNaN(raw)
    weights = Where(undefined, zero, raw)
"""
ROWS = """
    positions = Range(nil, length, unit)
    column = Unsqueeze(positions, at1)
    rows = GreaterOrEqual(column, {first_row})
"""
PADDING = """
    real = Cast<to=9>(attention_mask)
    columns = Unsqueeze(real, middle)
    keep = And(rows, columns)
"""
EVERYTHING = "size = Shape(scores)  keep = Expand(rows, size)"
_PATCHES = """
    embedded = Conv<strides=[{stride},{stride}]>(image, filters, bq)
    flat = Reshape(embedded, by_patch)
    tokens = Transpose<perm=[0,2,1]>(flat)
"""


def attention(
    projections=SEPARATE,
    keep=PADDING,
    first_row="nil",
    keys=TURN_KEYS,
    softmax="weights = Softmax(masked)",
    penalty=None,
    stride=None,
    ending=None,
):
    """One layer over 6 tokens. With a `stride`, they are the patches of an image.

    An `ending` makes `y` from `joined`, attention's result.
    """
    source = "float[N,3,8,12] image" if stride else f"float[N,6,{WIDTH}] tokens"
    source += ", int64[N,6] attention_mask" * (keep == PADDING)
    return model(
        f"""g ({source}) => (float[N,6,{WIDTH}] y) {{
            {_PATCHES.format(stride=stride) if stride else ""}
            {projections}
            {keys}
            scores = MatMul(q, keys)
            scaled = Mul(scores, scale)
            sizes = Shape(tokens)
            length = Gather(sizes, unit)
            {ROWS.format(first_row=first_row)}
            {keep}
            mask = Where(keep, zero, penalty)
            masked = Add(scaled, mask)
            {softmax}
            mixed = MatMul(weights, v)
            back = Transpose<perm=[0,2,1,3]>(mixed)
            {"joined" if ending else "y"} = Reshape(back, whole)
            {ending or ""}
        }}""",
        **{f"w{p}": normal(WIDTH, WIDTH, seed=i, scale=0.12) for i, p in enumerate("qkv")},
        **{f"b{p}": normal(WIDTH, seed=i, scale=0.3) for i, p in enumerate("qkv")},
        **{f"at{i}": [i] for i in range(4)},
        wqkv=normal(WIDTH, 3 * WIDTH, scale=0.12),
        bqkv=normal(3 * WIDTH, scale=0.3),
        filters=normal(WIDTH, 3, 4, 4, scale=0.15),
        by_patch=[0, WIDTH, 6],
        by_head=[0, 0, HEADS, WIDTH // HEADS],
        in_three=[0, 0, 3, HEADS, WIDTH // HEADS],
        merged=[-1, 6, WIDTH // HEADS],
        turned_sizes=[HEADS, WIDTH // HEADS, 6],
        whole=[0, 0, WIDTH],
        middle=[1, 2],
        nil=0,
        unit=1,
        two=2,
        scale=0.2,
        zero=0.0,
        penalty=np.finfo(np.float32).min if penalty is None else penalty,
    )


def feed(proto, count=24):
    lengths = np.random.default_rng(0).integers(2, 7, (count, 1))
    arrays = {
        "tokens": normal(count, 6, WIDTH),
        "image": normal(count, 3, 8, 12),
        "attention_mask": (np.arange(6) < lengths).astype(np.int64),
    }
    return {value.name: arrays[value.name] for value in proto.graph.input}

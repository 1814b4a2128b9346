"""Graphs drawn from a seed, in which each rewrite finds its pattern or a near miss of it."""

import numpy as np
from onnx.numpy_helper import to_array

from support import graphs

HEADS, WIDTH = 2, 16
_SWAP = "Transpose<perm=[0,2,1,3]>"
_LOWEST = np.finfo(np.float32).min


def _text(pick, also):
    """Queries, keys and the mask each have a batch size of their own, or share one."""
    own_keys, mask_batch = pick(False, True), pick("N", "N", "M")
    inputs = f"float[N,S,{WIDTH}] x, int64[{mask_batch},{'T' if own_keys else 'S'}] real"
    inputs += f", float[{pick('N', 'K')},T,{WIDTH}] memory" * own_keys
    sources = {"q": "x"} | dict.fromkeys("kv", "memory" if own_keys else "x")
    lines = [
        f"{p}0 = MatMul({source}, w{p})  {p}1 = Add({p}0, bias)"
        f"  {p}2 = Reshape({p}1, by_head)  {p} = {_SWAP}({p}2)"
        for p, source in sources.items()
    ]
    size = pick(
        "size = Shape(scores)",
        "b = Shape<end=1>(real)  s = Shape<start=1, end=2>(x)  t = Shape<start=1>(real)"
        "  size = Concat<axis=0>(b, ones, s, t)",
    )
    keep = pick("Expand(columns, size)", "Expand(yes, size)", "Identity(columns)")
    softmax = pick(
        "weights = Softmax(masked)",
        "raw = Softmax(masked)  nan = IsNaN(raw)  weights = Where(nan, zero, raw)",
        "raw = Softmax(masked)  nan = IsNaN(raw)  weights = Where(nan, half, raw)",
    )
    added = f"masked = Add({pick('scaled, mask', 'mask, scaled')})"
    masking = also(added, added, added, "masked = Where(keep, scaled, penalty)")
    whole = also("whole", "computed")
    body = f"""{" ".join(lines)}
        keys = Transpose<perm=[0,1,3,2]>(k)  scores = MatMul(q, keys)  scaled = Mul(scores, half)
        flags = Cast<to=9>(real)  {_columns(also)}  {size}  keep = {keep}
        mask = Where(keep, zero, penalty)  {masking}
        {softmax}  mixed = MatMul(weights, v)  back = {_SWAP}(mixed)
        leading = Shape<end=2>(back)  computed = Concat<axis=0>(leading, rest)
        tokens = Reshape(back, {whole})"""
    return inputs, body


def _columns(pick):
    """The mask as [batch, 1, 1, keys]: directly, or looked up by either exporter's indices."""
    rows, places = pick(*[("rows", "places")] * 3, ("first_rows", "places"), ("rows", "reversed"))
    indices = """dims = Shape(flags)  count = Gather(dims, first)  length = Gather(dims, last)
        row = Range(first, count, unit)  rows = Unsqueeze(row, trailing)
        place = Range(first, length, unit)  shifted = Add(place, first)
        places = Unsqueeze(shifted, leading_axes)
        first_rows = Mul(rows, first)  end = Add(length, last)  reversed = Sub(end, places)"""
    return pick(
        "columns = Unsqueeze(flags, middle)",
        f"""{indices}  grid = Max({rows}, {places})  grid_size = Shape(grid)
        r = Expand({rows}, grid_size)  c = Expand({places}, grid_size)
        r5 = Unsqueeze(r, rest)  c5 = Unsqueeze(c, rest)  pairs = Concat<axis=-1>(r5, c5)
        columns = GatherND(flags, pairs)""",
        f"""{indices}  flat = Flatten<axis=2>(flags)  stride = Gather(dims, ones)
        starts = Mul({rows}, stride)  offsets = Add({places}, starts)  found = Gather(flat, offsets)
        line = Reshape(found, rest)  grid_size = Shape(offsets)
        columns = Reshape(line, grid_size)""",
    )


def _image(pick, also):
    stride = pick(4, 4, 2)
    norm = also(
        "scaled = Mul(stem, channels)  normed = Add(channels, scaled)",
        "centred = Sub(stem, channels)  normed = Div(centred, root)",
        "normed = Sub(channels, stem)",
        "scaled = Mul(stem, channels)  normed = Add(scaled, stem)",
        "normed = Identity(stem)",
    )
    body = f"""stem = Conv<pads=[1,1,1,1]>(x, kernel, three)  {norm}  active = Relu(normed)
        pooled = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(active)
        mean = ReduceMean<axes={pick([2, 3], [-1, -2], [1, 2])}>(pooled)  image = Sub(pooled, mean)
        cut = Conv<strides=[{stride},{stride}]>(image, filters, bias)  flat = Reshape(cut, by_patch)
        patches = Transpose<perm=[0,2,1]>(flat)
        n = Shape<end=1>(x)  grid = Concat<axis=0>(n, ones, width)  filled = Expand(half, grid)
        ramp = CumSum(filled, {pick("last", "first")})  wave = Sin(ramp)
        tokens = Add(patches, wave)"""
    return f"float[N,3,{pick('8,8', '8,8', 'S,T')}] x", body


def model(seed):
    def picker(rng):
        return lambda *options: options[rng.integers(len(options))]

    pick, also = picker(np.random.default_rng(seed)), picker(np.random.default_rng([seed, 1]))
    inputs, body = (_image if seed % 4 == 0 else _text)(pick, also)
    body += picker(np.random.default_rng([seed, 2]))(
        "  joined = Identity(tokens)",
        "  layer = MatMul(tokens, wk)  joined = Add(layer, bias)",
        "  layer = MatMul(tokens, wk)  shifted_layer = Add(bias, layer)"
        "  joined = Add(shifted_layer, layer)",
    )
    head = pick("Gather<axis=1>(out, first)", "Gather<axis=1>(out, last)", "Identity(out)")
    scaled = also(
        "wide = Identity(product)",
        "biased = Add(bias, product)  wide = Mul(biased, gains)",
        "wide = Div(product, gains)",
        "wide = Sub(gains, product)",
        "wide = Mul(product, deep_gains)",
        "more = Mul(product, gains)  wide = Add(more, product)",
    )
    proto = graphs.model(
        f"""g ({inputs}) => (float[] y) {{ {body}
            product = MatMul(joined, wq)  {scaled}
            small = Div(wide, root)  erf = Erf(small)  up = Add(erf, one)
            both = Mul(wide, up)  gelu = Mul(both, factor)  out = Add(gelu, joined)  y = {head}
        }}""",
        **{f"w{p}": graphs.normal(WIDTH, WIDTH, seed=i, scale=0.3) for i, p in enumerate("qkv")},
        bias=graphs.normal(WIDTH),
        gains=np.linspace(0.5, 2, WIDTH),
        deep_gains=np.linspace(0.5, 2, WIDTH).reshape(1, 1, 1, WIDTH),
        three=graphs.normal(3),
        kernel=graphs.normal(3, 3, 3, 3, scale=0.2),
        filters=graphs.normal(WIDTH, 3, 4, 4, scale=0.2),
        by_head=[0, 0, HEADS, WIDTH // HEADS],
        by_patch=[0, WIDTH, -1],
        whole=[0, 0, WIDTH],
        middle=[1, 2],
        ones=[1],
        width=[WIDTH],
        channels=graphs.normal(1, 3, 1, 1),
        trailing=[1, 2, 3],
        leading_axes=[0, 1, 2],
        rest=[-1],
        unit=1,
        first=0,
        last=-1,
        yes=True,
        zero=0.0,
        half=0.5,
        one=1.0,
        root=np.sqrt(2),
        factor=pick(0.5, 0.5, 0.5004, np.full((1, 1, 1, 1), 0.5)),
        penalty=pick(-1e4, _LOWEST, -np.inf),
    )
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return proto


def rounding(proto, arrays):
    """In a row that is all padding, a penalty of 10,000 leaves the scores only three decimals."""
    [penalty] = (to_array(one) for one in proto.graph.initializer if one.name == "penalty")
    is_empty = "real" in arrays and not arrays["real"].any(axis=1).all()
    return 3e-3 if is_empty and penalty == -1e4 else 0


def feed(proto, rng, fixed):
    """Batch sizes are 1 or one other number, so some broadcast. A row may be all padding."""
    is_image = len(proto.graph.input) == 1
    batch, sizes = int(rng.integers(2, 4)), dict(fixed)
    for name in "NMK":
        sizes.setdefault(name, int(rng.choice([1, batch])))
    for name in "ST":
        sizes.setdefault(name, int(rng.choice([4, 8, 12] if is_image else [1, 3, 5])))
    arrays = {}
    for value in proto.graph.input:
        shape = [sizes.get(d.dim_param, d.dim_value) for d in value.type.tensor_type.shape.dim]
        arrays[value.name] = rng.standard_normal(shape).astype(np.float32)
    if "real" in arrays:
        count, length = arrays["real"].shape
        arrays["real"] = (np.arange(length) < rng.integers(0, length + 1, (count, 1))).astype("i8")
    return arrays

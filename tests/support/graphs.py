"""Tiny models, built in code."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper


def model(text, opset=17, **weights):
    """A model from ONNX's text syntax. Each node is named after its first output."""
    header = f'<ir_version: {8 if opset < 19 else 10}, opset_import: ["": {opset}, "acme": 1]>'
    proto = onnx.parser.parse_model(header + text)
    if "acme." not in text:
        del proto.opset_import[1]
    for node in proto.graph.node:
        node.name = f"{node.output[0]}_node"
    for name, array in weights.items():
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def run(proto, feed):
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else str(proto)
    session = ort.InferenceSession(source, providers=["CPUExecutionProvider"])
    return dict(zip((o.name for o in session.get_outputs()), session.run(None, feed), strict=True))


def rename(proto, names):
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in proto.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return proto


def mlp(seed=0, batch="N", width=32):
    return model(
        f"""mlp (float[{batch},16] x) => (float[{batch},16] y) {{
            h = MatMul(x, w1)
            b = Add(h, bias)
            r = Relu(b)
            y = MatMul(r, w2)
        }}""",
        w1=normal(16, width, seed=seed, scale=0.3),
        bias=normal(width, seed=seed),
        w2=normal(width, 16, seed=seed, scale=0.3),
    )


def cnn(size=16):
    """A stem, a residual block and a classifier."""
    return model(
        f"""cnn (float[N,3,{size},{size}] image) => (float[N,16] scores) {{
            stem = Conv<pads=[1,1,1,1]>(image, w0, b0)
            stem_relu = Relu(stem)
            pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(stem_relu)
            first = Conv<pads=[1,1,1,1]>(pooled, w1, b1)
            first_relu = Relu(first)
            second = Conv<pads=[1,1,1,1]>(first_relu, w2, b2)
            sum = Add(second, pooled)
            block = Relu(sum)
            mean = GlobalAveragePool(block)
            flat = Flatten(mean)
            scores = Gemm<transB=1>(flat, w3, b3)
        }}""",
        w0=normal(64, 3, 3, 3, scale=0.2),
        w1=normal(64, 64, 3, 3, seed=1, scale=0.04),
        w2=normal(64, 64, 3, 3, seed=2, scale=0.04),
        w3=normal(16, 64, scale=0.2),
        **{f"b{i}": normal(64, seed=i, scale=0.1) for i in range(3)},
        b3=normal(16, scale=0.1),
    )


def exported_cnn(outputs="", mean="axes=[-1,-2]"):
    """A stem and a head as PyTorch exports them, with a target shape that is computed."""
    return model(
        f"""g (float[N,3,16,16] image) => (float[N,8] y{outputs}) {{
            stem = Conv<pads=[1,1,1,1]>(image, w0, b0)
            active = Relu(stem)
            pooled = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(active)
            features = Conv(pooled, w1)
            mean = ReduceMean<{mean}>(features)
            batch = Shape<end=1>(image)
            sizes = Concat<axis=0>(batch, width)
            y = Reshape<allowzero=1>(mean, sizes)
        }}""",
        w0=normal(16, 3, 3, 3, scale=0.2),
        b0=normal(16),
        w1=normal(8, 16, 1, 1, scale=0.3),
        width=[8],
    )


LAYER_NORM = """
    mean = ReduceMean<axes=[-1]>({x})
    centred = Sub({x}, mean)
    squared = Pow(centred, two)
    variance = ReduceMean<axes=[-1]>(squared)
    shifted = Add(variance, epsilon)
    deviation = Sqrt(shifted)
    {y} = Div(centred, deviation)
"""


def transformer(width=64, heads=2):
    """One masked attention layer, spelt out as old exporters do."""
    projections = "".join(
        f"""
        {p}_product = MatMul(embedded, w{p})
        {p}_biased = Add({p}_product, b{p})
        {p}_split = Reshape({p}_biased, split_shape)
        {p} = Transpose<perm={perm}>({p}_split)"""
        for p, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    return model(
        f"""encoder (int64[N,L] input_ids, int64[N,L] attention_mask)
        => (float[N,L,{width}] hidden) {{
            embedded = Gather(table, input_ids)
            mask = Cast<to=1>(attention_mask)
            wide_mask = Unsqueeze<axes=[1,2]>(mask)
            inverted = Sub(one, wide_mask)
            penalty = Mul(inverted, lowest)
            {projections}
            scores = MatMul(q, k)
            scaled = Div(scores, root)
            masked = Add(scaled, penalty)
            weights = Softmax<axis=3>(masked)
            mixed = MatMul(weights, v)
            back = Transpose<perm=[0,2,1,3]>(mixed)
            merged = Reshape(back, merge_shape)
            projected = MatMul(merged, wo)
            residual = Add(projected, embedded)
            {LAYER_NORM.format(x="residual", y="normed")}
            gained = Mul(normed, gain)
            shifted_back = Add(gained, bq)
            hidden = MatMul(shifted_back, wf)
        }}""",
        opset=11,
        table=normal(50, width),
        **{f"w{p}": normal(width, width, seed=i, scale=0.12) for i, p in enumerate("qkvof")},
        **{f"b{p}": normal(width, seed=i, scale=0.1) for i, p in enumerate("qkv")},
        split_shape=[0, 0, heads, width // heads],
        merge_shape=[0, 0, width],
        gain=1 + normal(width, scale=0.1),
        root=np.sqrt(width / heads),
        one=1.0,
        two=2.0,
        epsilon=1e-12,
        lowest=np.finfo(np.float32).min,
    )


WHOLE_NORM = "normed = LayerNormalization(summed, gain)"
HALF_FIRST = "halved = Mul(half, shifted)  active = Mul(wide, halved)"


def token_classifier(norm=WHOLE_NORM, token=0, outputs="", gelu=HALF_FIRST):
    """A feed-forward block with PyTorch's GELU, of which the head reads one token."""
    return model(
        f"""g (float[N,6,64] x) => (float[N,64] y{outputs}) {{
            pooled = ReduceMean<axes=[1]>(x)
            mixed = Add(x, pooled)
            product = MatMul(mixed, w1)
            wide = Add(bias, product)
            scaled = Div(wide, root)
            erf = Erf(scaled)
            shifted = Add(erf, one)
            {gelu}
            narrow = MatMul(active, w2)
            placed = Add(narrow, positions)
            context = Add(placed, pooled)
            summed = Add(context, mixed)
            {norm}
            y = Gather<axis=1>(normed, token)
        }}""",
        w1=normal(64, 128, scale=0.12),
        w2=normal(128, 64, scale=0.12),
        bias=normal(128),
        positions=normal(6, 64),
        gain=1 + normal(64, scale=0.1),
        token=token,
        root=np.sqrt(2),
        one=1.0,
        half=0.5,
    )


def tokens(count, length=12, seed=0):
    rng = np.random.default_rng(seed)
    mask = (np.arange(length) < rng.integers(3, length + 1, (count, 1))).astype(np.int64)
    return {"input_ids": rng.integers(1, 50, (count, length)) * mask, "attention_mask": mask}


def positions(axis=1, masking="mask = Expand(one, grid)"):
    """Adds a position encoding that is summed up from a mask, as detectors do."""
    return model(
        f"""positions (float[N,12,16] x) => (float[N,12,16] y) {{
            count = Shape<end=1>(x)
            grid = Concat<axis=0>(count, sides)
            {masking}
            rows = CumSum(mask, axis)
            last = Slice(rows, starts, ends, starts_axis)
            share = Div(rows, last)
            column = Unsqueeze(share, three)
            angle = Mul(column, rates)
            sine = Sin(angle)
            cosine = Cos(angle)
            both = Concat<axis=3>(sine, cosine)
            target = Concat<axis=0>(count, rest)
            encoding = Reshape(both, target)
            placed = Add(x, encoding)
            y = MatMul(placed, w)
        }}""",
        one=1.0,
        sides=[3, 4],
        axis=axis,
        starts=[-1],
        ends=[2**62],
        starts_axis=[1],
        three=[3],
        rates=normal(8),
        rest=[12, 16],
        w=normal(16, 16, scale=0.3),
    )

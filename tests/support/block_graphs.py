"""Stacks of transformer blocks, in the spellings of PyTorch's exporters."""

import numpy as np

from support import graphs

_SWAP = "Transpose<perm=[0,2,1,3]>"
_TURN = f"k{{i}} = {_SWAP}(k_split{{i}})"
_GUARD = "raw{i} = Softmax(masked{i})  nan{i} = IsNaN(raw{i})  p{i} = Where(nan{i}, zero, raw{i})"
_SCALE_FIRST = """small_q{i} = Mul(q{i}, root_scale)  small_k{i} = Mul(keys{i}, root_scale)
    scores{i} = MatMul(small_q{i}, small_k{i})"""
_EAGER = f"""{_TURN}  keys{{i}} = Transpose<perm=[0,1,3,2]>(k{{i}})
    scores{{i}} = MatMul(q{{i}}, keys{{i}})  scaled{{i}} = Mul(scores{{i}}, scale)"""
SPELLINGS = {
    "eager": f"""{_EAGER}  mask{{i}} = Where(keep, zero, lowest)
        masked{{i}} = Add(scaled{{i}}, mask{{i}})  p{{i}} = Softmax(masked{{i}})""",
    "masked_fill": f"""{_EAGER}  drop{{i}} = Not(keep)
        masked{{i}} = Where(drop{{i}}, lowest, scaled{{i}})  p{{i}} = Softmax(masked{{i}})""",
    "legacy_sdpa": f"""keys{{i}} = Transpose<perm=[0,2,3,1]>(k_split{{i}})  {_SCALE_FIRST}
        mask{{i}} = Where(keep, zero, endless)  masked{{i}} = Add(scores{{i}}, mask{{i}})
        {_GUARD}""",
    "dynamo_sdpa": f"""{_TURN}  merged{{i}} = Reshape(k{{i}}, together)
        turned{{i}} = Transpose<perm=[0,2,1]>(merged{{i}})  keys{{i}} = Reshape(turned{{i}}, apart)
        {_SCALE_FIRST}  mask{{i}} = Where(keep, zero, lowest)
        masked{{i}} = Add(scores{{i}}, mask{{i}})  {_GUARD}""",
}
ACTIVATIONS = {
    "relu": "active{i} = Relu(up{i})",
    "gelu": """small{i} = Div(up{i}, root)  erf{i} = Erf(small{i})  raised{i} = Add(erf{i}, one)
        both{i} = Mul(up{i}, raised{i})  active{i} = Mul(both{i}, half)""",
    "silu": "gate{i} = Sigmoid(up{i})  active{i} = Mul(up{i}, gate{i})",
    "tanh": "active{i} = Tanh(up{i})",
}


def _linear(name, source):
    return f"{name}_product = MatMul({source}, w_{name})  {name} = Add({name}_product, b_{name})"


def _flattened_linear(name, source):
    """As GPT-2 has it."""
    return f"""{name}_flat = Reshape({source}, by_token)
        {name}_product = Gemm({name}_flat, w_{name}, b_{name})
        {name}_sizes = Concat<axis=0>(n, s, width)
        {name} = Reshape({name}_product, {name}_sizes)"""


def _block(i, spelling, pre_norm, activation, linear):
    def branch(name, source, body, result):
        norm = "LayerNormalization({}, gain, shift)"
        if pre_norm:
            return f"{name}_in = {norm.format(source)}  {body}  {result} = Add({name}, {source})"
        body = body.replace(f"({name}_in,", f"({source},")
        return (
            f"{body}  {name}_sum = Add({name}, {source})  {result} = {norm.format(name + '_sum')}"
        )

    projections = " ".join(
        f"{linear(f'{p}_all{i}', f'out{i}_in')}  {p}_split{i} = Reshape({p}_all{i}, by_head)"
        for p in "qkv"
    )
    attention = f"""{projections}  q{i} = {_SWAP}(q_split{i})  v{i} = {_SWAP}(v_split{i})
        {SPELLINGS[spelling].format(i=i)}  mixed{i} = MatMul(p{i}, v{i})
        back{i} = {_SWAP}(mixed{i})  joined{i} = Reshape(back{i}, whole)
        {linear(f"out{i}", f"joined{i}")}"""
    forward = f"""{linear(f"up{i}", f"down{i}_in")}  {ACTIVATIONS[activation].format(i=i)}
        {linear(f"down{i}", f"active{i}")}"""
    first = branch(f"out{i}", f"x{i}", attention, f"middle{i}")
    return f"{first}  {branch(f'down{i}', f'middle{i}', forward, f'x{i + 1}')}"


def encoder(
    spelling="eager",
    blocks=2,
    width=64,
    head=32,
    length=12,
    pre_norm=True,
    activation="relu",
    outlier=1,
    flattened=False,
):
    """Its head reads the first token. `length` is a number or a name."""
    names = [f"{n}{i}" for i in range(blocks) for n in "q_all k_all v_all out up down".split()]
    linear, weights = _flattened_linear if flattened else _linear, {}
    if flattened:
        weights = {"by_token": [-1, width], "width": [width]}
    for seed, name in enumerate(names):
        weights[f"w_{name}"] = graphs.normal(width, width, seed=seed, scale=width**-0.5)
        weights[f"b_{name}"] = graphs.normal(width, seed=seed, scale=0.1)
    weights["w_up0"][:, 5] *= outlier
    weights["w_down0"][5] /= outlier**0.8
    return graphs.model(
        f"""g (int64[N,{length}] input_ids, int64[N,{length}] attention_mask) => (float[N,16] y) {{
            x0 = Gather(table, input_ids)
            real = Cast<to=9>(attention_mask)  keep = Unsqueeze(real, middle)
            n = Shape<end=1>(input_ids)  s = Shape<start=1>(input_ids)
            by_head = Concat<axis=0>(n, s, rest, head)  whole = Concat<axis=0>(n, s, rest)
            together = Concat<axis=0>(rest, s, head)  apart = Concat<axis=0>(n, heads, head, s)
            {" ".join(_block(i, spelling, pre_norm, activation, linear) for i in range(blocks))}
            first = Gather<axis=1>(x{blocks}, nil)  y = MatMul(first, w_head)
        }}""",
        **weights,
        table=graphs.normal(50, width),
        w_head=graphs.normal(width, 16, scale=width**-0.5),
        gain=np.where(np.arange(width) == 3, 6.0, 1.0),  # an outlier, for smoothing to move
        shift=graphs.normal(width, scale=0.1),
        middle=[1, 2],
        rest=[-1],
        head=[head],
        heads=[width // head],
        nil=0,
        zero=0.0,
        half=0.5,
        one=1.0,
        root=np.sqrt(2),
        scale=head**-0.5,
        root_scale=head**-0.25,
        lowest=np.finfo(np.float32).min,
        endless=-np.inf,
    )

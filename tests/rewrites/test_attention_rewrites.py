"""The rewrites for masks, packed projections and patch embeddings."""

from collections import Counter

import numpy as np
import onnx
import pytest

from planforge.graph import widening
from planforge.losses import relative_error
from support import attention_graphs as spelt
from support import graphs
from support.variants import CUDA, TYPED, WEAKLY_TYPED, Calibrated, run_exactly

TOLERANCES = {"fp32": 1e-5, "fp16": 5e-3, "int8": 0.06}
precisions = pytest.mark.parametrize("precision", ["fp32", "fp16"])


class Rewritten:
    """Checks that the outputs are those of the source."""

    def __init__(self, folder, proto, precision="fp32", dialect=TYPED, **knobs):
        self.feed = spelt.feed(proto)
        model = Calibrated(folder, proto, self.feed)
        self.traits = model.facts.traits
        self.model = onnx.load(
            model.variant(dialect, precision=precision, **knobs)[1] / "model.onnx"
        )
        self.ops = Counter(node.op_type for node in self.model.graph.node)
        actual, expected = (graphs.run(one, self.feed)["y"] for one in (self.model, proto))
        assert relative_error(actual, expected) < TOLERANCES[precision]

    def mask_shape(self):
        made = {node.output[0]: node for node in self.model.graph.node}
        [softmax] = [node for node in made.values() if node.op_type == "Softmax"]
        if (added := made[softmax.input[0]]).op_type != "Add":
            return None
        self.model.graph.output.add(name=added.input[1])
        return graphs.run(self.model, self.feed)[added.input[1]].shape


@precisions
@pytest.mark.parametrize(
    ("keep", "shape"), [(spelt.EVERYTHING, None), (spelt.PADDING, (24, 1, 1, 6))]
)
def test_a_mask_keeps_only_what_can_vary(tmp_path, keep, shape, precision):
    result = Rewritten(tmp_path, spelt.attention(keep=keep), precision, lean_masks="on")
    assert "lean_masks" in result.traits
    assert result.mask_shape() == shape


def test_a_mask_whose_rows_differ_keeps_them(tmp_path):
    proto = spelt.attention(first_row="two", penalty=-3.0)
    result = Rewritten(tmp_path, proto, lean_masks="on")
    assert "lean_masks" not in result.traits
    assert result.mask_shape() == (24, 1, 6, 6)


@precisions
@pytest.mark.parametrize("penalty", [-1e9, -np.inf])
def test_the_guard_against_nan_goes_only_with_a_finite_mask(tmp_path, penalty, precision):
    proto = spelt.attention(softmax=spelt.NAN_GUARD, penalty=penalty)
    result = Rewritten(tmp_path, proto, precision, lean_masks="on")
    assert result.ops["IsNaN"] == np.isinf(penalty)


def test_the_guard_stays_where_a_masked_score_overflows_fp16(tmp_path, monkeypatch):
    monkeypatch.setattr(widening, "applies", lambda model: False)  # as beside a plugin
    proto = graphs.model(
        """g (float16[N,3,4] q, int64[N,1,3] real) => (float16[N,3,3] y) {
            scores = MatMul(q, keys)  keep = Cast<to=9>(real)  mask = Where(keep, zero, least)
            masked = Add(scores, mask)  raw = Softmax(masked)
            undefined = IsNaN(raw)  weights = Where(undefined, zero, raw)  y = Neg(weights)
        }""",
        keys=np.full((4, 3), -8, np.float16),
        zero=np.float16(0),
        least=np.finfo(np.float16).min,
    )
    queries = 1 + np.abs(graphs.normal(12, 3, 4))
    feed = {"q": queries.astype(np.float16), "real": np.ones((12, 1, 3), np.int64)}
    folder = Calibrated(tmp_path, proto, feed).variant(lean_masks="on")[1]
    assert not run_exactly(folder, feed | {"real": feed["real"] * 0})[0].any()


@pytest.mark.parametrize("knob", ["on", "packed"])
def test_fused_attention_zeroes_a_row_that_is_all_minus_infinity(tmp_path, knob):
    proto = spelt.attention(first_row="two", softmax=spelt.NAN_GUARD, penalty=-np.inf)
    assert Rewritten(tmp_path, proto, fused_attention=knob).ops["Softmax"] == 0


@pytest.mark.parametrize(
    "step", ["m{next} = Add(m{i}, one)", "p{i} = Mul(m{i}, x) m{next} = Sub(m{i}, p{i})"]
)
@pytest.mark.extended
def test_a_long_chain_behind_a_mask_is_no_obstacle(tmp_path, step):
    chain = " ".join(step.format(i=i, next=i + 1) for i in range(500))
    proto = graphs.model(
        f"""g (float[N,4] x) => (float[N,4] y) {{
            m0 = Sub(x, x)  {chain}
            scores = MatMul(x, w)  masked = Add(scores, m500)  y = Softmax(masked)
        }}""",
        w=graphs.normal(4, 4),
        one=1e-3,
    )
    feed = {"x": graphs.normal(12, 4)}
    file = Calibrated(tmp_path, proto, feed).variant(lean_masks="on")[1] / "model.onnx"
    assert relative_error(graphs.run(file, feed)["y"], graphs.run(proto, feed)["y"]) < 1e-5


def test_a_pinned_node_passes_its_pin_to_what_replaces_it(tmp_path):
    proto = spelt.attention(stride=4)
    variant, folder = Calibrated(tmp_path, proto, spelt.feed(proto)).variant(
        WEAKLY_TYPED,
        {"fp32": ["embedded_node", "mask_node", "masked_node"]},
        precision="int8",
        lean_masks="on",
        patch_matmul="on",
    )
    made_by = {n.output[0]: n.op_type for n in onnx.load(folder / "model.onnx").graph.node}
    pinned = Counter(made_by[name] for name in variant.keep_fp32)
    assert (pinned["MatMul"], pinned["Where"], pinned["Add"]) == (1, 1, 2)


def test_layers_that_share_a_mask_may_finish_in_any_order(tmp_path):
    layers = "".join(
        f"""keys{i} = Transpose<perm=[0,1,3,2]>({key})  scores{i} = MatMul(q, keys{i})
            masked{i} = Add(scores{i}, mask)  weights{i} = Softmax(masked{i}) """
        for i, key in enumerate("kv")
    )
    proto = spelt.attention(
        softmax=f"""{layers} second = MatMul(weights1, k)  first = MatMul(weights0, v)
            both = Sub(first, second)  weights = MatMul(both, keys)"""
    )
    assert Rewritten(tmp_path, proto, fused_attention="packed").ops["Attention"] == 2


def test_an_uneven_split_is_not_taken_for_three_projections(tmp_path):
    uneven = spelt.PROJECTIONS["gathered"].replace(
        "v = Gather(stack, unit)",
        "parts_of = Concat<axis=0>(at2, at1)  pair, last = Split(stack, parts_of)"
        " v = Squeeze(last, at0)",
    )
    ops = Rewritten(tmp_path, spelt.attention(uneven), fused_attention="packed").ops
    assert (ops["MultiHeadAttention"], ops["Attention"]) == (1, 0)


@precisions
@pytest.mark.parametrize("projections", spelt.PROJECTIONS)
def test_three_projections_are_packed_into_the_attention(tmp_path, projections, precision):
    proto = spelt.attention(spelt.PROJECTIONS[projections])
    ops = Rewritten(tmp_path, proto, precision, fused_attention="packed", lean_masks="on").ops
    assert (ops["Attention"], ops["MatMul"]) == (1, 0)


@precisions
@pytest.mark.parametrize(("knob", "op"), [("on", "MultiHeadAttention"), ("packed", "Attention")])
def test_pytorchs_own_attention_is_fused(tmp_path, knob, op, precision):
    proto = spelt.attention(keys=spelt.TURN_MERGED_KEYS, softmax=spelt.NAN_GUARD)
    ops = Rewritten(tmp_path, proto, precision, fused_attention=knob).ops
    assert (ops[op], ops["Softmax"]) == (1, 0)


@pytest.mark.parametrize(
    "change",
    [
        ("v_product = MatMul(tokens,", "other = Relu(tokens) v_product = MatMul(other,"),
        ("Add(k_product, bk)", "Add(k_product, tokens)"),
        ("q_split = Reshape(q_biased,", "bent = Tanh(q_biased) q_split = Reshape(bent,"),
    ],
)
def test_projections_that_cannot_be_packed_stay_apart(tmp_path, change):
    proto = spelt.attention(spelt.SEPARATE.replace(*change))
    ops = Rewritten(tmp_path, proto, fused_attention="packed").ops
    assert (ops["MultiHeadAttention"], ops["MatMul"]) == (1, 3)


_PLACED = spelt.SEPARATE.replace("v_product = MatMul(tokens,", "v_product = MatMul(other,")
_LAYER = "layer = MatMul(joined, wq)  y = Add(bk, layer)"
_MORE = "layer = MatMul(joined, wq)  more = Add(layer, bk)  y = Mul(more, {})".format
_WRITTEN_OVER = "over = Where(keep, scaled, scale)  weights = Softmax(over)"


@precisions
@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, "q"),
        ({"keys": spelt.TURN_MERGED_KEYS, "softmax": spelt.NAN_GUARD, "penalty": -1e4}, "q"),
        ({"first_row": "two", "softmax": spelt.NAN_GUARD, "penalty": -np.inf}, "qv"),
        ({"softmax": _WRITTEN_OVER}, "qk"),
        ({"ending": "y = Relu(joined)"}, "qv"),
        ({"ending": "layer = MatMul(joined, wq)  y = Add(layer, tokens)"}, "qv"),
        ({"ending": _MORE("joined")}, "qv"),
        ({"ending": _MORE("layer")}, "qv"),
        ({"ending": _MORE("v_biased")}, "qv"),
        ({"ending": _MORE("k_biased")}, "qk"),
        ({"projections": spelt.SEPARATE}, "qkv"),
    ],
)
def test_attention_keeps_only_the_biases_that_it_needs(tmp_path, options, left, precision):
    usual = {"projections": f"other = Relu(tokens) {_PLACED}", "ending": _LAYER}
    proto = spelt.attention(**usual | options)
    result = Rewritten(tmp_path, proto, precision, CUDA, fold_attention_biases="on")
    names = {node.name for node in result.model.graph.node}
    assert "".join(p for p in "qkv" if f"{p}_biased_node" in names) == left
    assert ("fold_attention_biases" in result.traits) == (left != "qkv")


def test_attention_over_no_keys_gets_no_bias_of_the_values(tmp_path):
    memory = spelt.SEPARATE.replace("tokens, wk", "memory, wk").replace("tokens, wv", "memory, wv")
    proto = spelt.attention(memory, "keep = Identity(rows)", ending=_LAYER)
    proto.graph.input.append(onnx.helper.make_tensor_value_info("memory", 1, ["N", "M", 64]))
    feed = {"tokens": graphs.normal(24, 6, 64), "memory": graphs.normal(24, 5, 64)}
    folder = Calibrated(tmp_path, proto, feed).variant(CUDA, fold_attention_biases="on")[1]
    assert "k_biased_node" not in {n.name for n in onnx.load(folder / "model.onnx").graph.node}
    feed["memory"] = feed["memory"][:, :0]
    found, expected = (graphs.run(one, feed)["y"] for one in (folder / "model.onnx", proto))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("dialect", [TYPED, WEAKLY_TYPED])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_patches_are_embedded_by_a_product(tmp_path, precision, dialect):
    proto = spelt.attention(keep=spelt.EVERYTHING, stride=4)
    result = Rewritten(tmp_path, proto, precision, dialect, patch_matmul="on")
    assert "patch_matmul" in result.traits and "conv" not in result.traits
    assert result.ops["Conv"] == 0


def test_overlapping_patches_stay_a_convolution(tmp_path):
    result = Rewritten(
        tmp_path, spelt.attention(keep=spelt.EVERYTHING, stride=3), patch_matmul="on"
    )
    assert "patch_matmul" not in result.traits and "conv" in result.traits
    assert result.ops["Conv"] == 1


def test_sizes_that_torchscript_leaves_as_minus_one_are_worked_out(tmp_path):
    proto = spelt.attention(keep=spelt.EVERYTHING, stride=4)
    open_targets = {"by_patch": [0, spelt.WIDTH, -1], "by_head": [0, 0, -1, 32]}
    for tensor in proto.graph.initializer:
        if target := open_targets.get(tensor.name):
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(target), f"{tensor.name}_given"))
    for name in open_targets:
        # A target that is computed, as the tracer's are.
        nodes = f"{name}_n = Shape<end=1>(image) {name}_rest = Slice({name}_given, at1, far)"
        nodes += f" {name} = Concat<axis=0>({name}_n, {name}_rest)"
        for node in reversed(graphs.model(f"g () => () {{ {nodes} }}").graph.node):
            proto.graph.node.insert(0, node)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array([9]), "far"))
    result = Rewritten(tmp_path, proto, patch_matmul="on", fused_attention="packed")
    assert (result.ops["Conv"], result.ops["Attention"]) == (0, 1)

"""Which graphs are packed, and how that goes with precisions and other rewrites."""

from collections import Counter

import numpy as np
import onnx
import pytest

from planforge.accuracy import row_leaks
from planforge.backends.local_tools import PlainSession
from planforge.backends.packer import Packer
from planforge.backends.protocol import Refused
from planforge.data.sample import Row, Sample
from planforge.errors import PlanforgeError
from planforge.graph import files
from planforge.rewrites.packing.pack_tokens import PackTokens
from planforge.rewrites.packing.packed_region import Declined
from planforge.shapes.packing import KEY, PLACES, SEQUENCE, SLOTS
from support import encoders, graphs
from support.encoders import encoder, examined, packed_run, texts
from support.variants import CPU, CUDA, WEAKLY_TYPED, Calibrated, exported, run_exactly


def ops(folder):
    return Counter(node.op_type for node in onnx.load(folder / "model.onnx").graph.node)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    model = Calibrated(tmp_path_factory.mktemp("encoder"), encoder(), texts(60, 20))
    return model, PackTokens().examine(files.load(model.export.graph)).packing


@pytest.mark.parametrize(
    ("head", "dims", "kept", "extendable"),
    [
        ("first", "N,S", (0,), True),
        ("last", "N,S", (-1,), False),
        ("mean", "N,S", (), True),
        ("tokens", "N,12", (), False),
    ],
)
def test_it_finds_what_the_head_reads(tmp_path, head, dims, kept, extendable):
    found = examined(tmp_path, encoder(head=head, dims=dims))
    assert (found.kept, found.extendable) == (kept, extendable)
    assert found.outputs == ("y",) * (head == "tokens")


@pytest.mark.parametrize(
    ("proto", "why"),
    [
        (encoder(head=encoders.UNMASKED_MEAN), "'y' depends on the padding"),
        (encoder(penalty=-3.0), "'y' depends on the padding"),
        (encoder(between=encoders.RUNNING_SUM), r"\(CumSum\) may mix tokens"),
        (encoder(dims="1,S"), "too small to pack"),
        (graphs.mlp(), "not masked"),
    ],
)
def test_it_declines_what_it_would_change(tmp_path, proto, why):
    with pytest.raises(Declined, match=why):
        examined(tmp_path, proto)
    assert not PackTokens()(files.load(tmp_path / "export/graph")).modified


_WORDS = """words_only = Greater(input_ids, window)  weights = Cast<to=1>(words_only)
    column_weights = Unsqueeze(weights, at2)  weighed = Mul(h2, column_weights)"""


@pytest.mark.parametrize(
    "head",
    [
        f"{_WORDS}  y = ReduceSum<keepdims=0>(weighed, at1)",
        """is_marker = Equal(input_ids, window)  flags = Cast<to=7>(is_marker)
        marker = ArgMax<axis=1>(flags)  y = GatherND<batch_dims=1>(h2, marker)""",
        """sums = CumSum(h2, nil)  words_only = Greater(input_ids, window)
        wide_flags = Unsqueeze(words_only, at2)  chosen = Where(wide_flags, sums, zero)
        y = ReduceSum<keepdims=0>(chosen, at1)""",
    ],
    ids=["weighted", "picked", "after another op"],
)
def test_a_head_that_chooses_tokens_by_their_ids_is_declined(tmp_path, head):
    with pytest.raises(Declined, match="chooses tokens by another input than the mask"):
        examined(tmp_path, encoder(head=head))


def test_zeros_that_the_ids_put_on_padding_stay(tmp_path):
    proto = encoder(head=f"{_WORDS}  y = Tanh(weighed)", has_tokens=True)
    feed = texts(6, 20)
    feed["input_ids"][:, 0] = encoders.WORDS - 1
    found, expected = packed_run(tmp_path, proto)(feed), graphs.run(proto, feed)["y"]
    assert not expected[feed["attention_mask"] == 0].any()
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_under_a_window_the_first_position_must_be_a_token(tmp_path):
    proto = encoder(mask="window")
    run, feed = packed_run(tmp_path, proto), texts(8, 40)
    encoders.assert_close(run(feed), graphs.run(proto, feed)["y"], feed)
    with pytest.raises(PlanforgeError, match=r"padding at position 0.*Pad on the right"):
        run(texts(8, 40, side="left"))


def test_under_a_window_a_head_at_the_last_position_is_declined(tmp_path):
    with pytest.raises(Declined, match="depends on the padding"):
        examined(tmp_path, encoder(mask="window", head="last"))


@pytest.mark.parametrize(
    "head",
    [
        """wide_mask = Unsqueeze(real, at2)  start = Sub(at1, at1)  end = Add(start, window)
        some = Slice(h2, start, end, at1)  theirs = Slice(wide_mask, start, end, at1)
        counted = Mul(some, theirs)  y = ReduceSum<keepdims=0>(counted, at1)""",
        """flat = Flatten<axis=2>(h2)  first = ArgMax<axis=1, keepdims=0>(real)
        batch = Gather(sizes, nil)  end = Mul(batch, length)  starts = Range(nil, end, length)
        places = Add(starts, first)  y = Gather(flat, places)""",
    ],
    ids=["the first 16 tokens", "an index into the flattened batch"],
)
def test_a_head_that_reads_by_position_is_packed_exactly(tmp_path, head):
    proto = encoder(head=head)
    run = packed_run(tmp_path, proto)
    for feed in (texts(8, 40), texts(8, 40, side="left"), texts(3, 9, side="anywhere")):
        encoders.assert_close(run(feed), graphs.run(proto, feed)["y"], feed)


def test_a_route_that_cannot_be_packed_is_refused(tmp_path):
    model = Calibrated(tmp_path, encoder(head=encoders.UNMASKED_MEAN), texts(20, 8))
    with pytest.raises(Refused, match="cannot be packed"):
        model.variant(pack_tokens="on")


@pytest.mark.parametrize(
    ("dialect", "precision", "tolerance"),
    [(CUDA, "fp16", 0.01), (WEAKLY_TYPED, "int8", 0.1), (CPU, "int8", 0.1)],
)
def test_a_precision_reaches_the_same_products(classifier, dialect, precision, tolerance):
    model, packing = classifier
    knobs = {"precision": precision, "one_token": "on"}
    knobs |= {"blocks": "whole", "residuals": "on"} if dialect is WEAKLY_TYPED else {}
    padded, padded_folder = model.variant(dialect, **knobs)
    packed, folder = model.variant(dialect, pack_tokens="on", **knobs)
    assert (packed.precision_share, packed.kept_high) == (padded.precision_share, padded.kept_high)
    assert ops(folder)["QuantizeLinear"] == ops(padded_folder)["QuantizeLinear"]

    def run(feed):
        if precision == "int8":
            return PlainSession(folder / "model.onnx").run(feed)
        return {"y": run_exactly(folder, feed)[0]}

    feed = texts(6, 20, seed=1, side="left")
    found = encoders.run_packed(run, packing, feed, few_shapes=True)
    encoders.assert_close(found, graphs.run(encoder(), feed)["y"], feed, tolerance)


def test_attention_still_fuses_and_the_last_layer_keeps_to_one_token(classifier):
    knobs = {"pack_tokens": "on", "one_token": "on", "fused_attention": "packed"}
    folder = classifier[0].variant(CUDA, **knobs)[1]
    assert (ops(folder)["Attention"], ops(folder)["Softmax"]) == (2, 0)
    narrowed = files.load(classifier[0].variant(CUDA, pack_tokens="on", one_token="on")[1])
    inferred = PackTokens().prepared(narrowed).graph
    shapes = {node.name: list(map(str, node.inputs[0].shape or ())) for node in inferred}
    assert shapes["out_0_node"] == ["packed_rows", "S", "32"]
    assert shapes["out_1_node"] == ["N", "1", "32"]


def test_the_runtimes_own_fusions_keep_a_mask_that_is_no_longer_read(classifier):
    folder = classifier[0].variant(CUDA, pack_tokens="on", transformer_fusions="on")[1]
    assert ops(folder)["SkipLayerNormalization"] == 2
    assert files.load(folder).graph.inputs[1].name == "attention_mask"


@pytest.mark.parametrize("leaks", [False, True])
def test_the_leak_check_sees_within_a_packed_row(classifier, leaks):
    model, packing = classifier
    session = PlainSession(model.variant(pack_tokens="on")[1] / "model.onnx")

    def engine(feed):
        if leaks:
            feed[SLOTS][[SEQUENCE, KEY]] = 0
        # As rounding does, this depends on where a sequence lies.
        return {"y": session.run(feed)["y"] + 0.01 * feed[PLACES][:, :1].astype(np.float32)}

    def run(feed):
        return {"y": encoders.run_packed(engine, packing, feed)}

    batch = Sample(texts(8, 20), tuple(Row(f"text {index}") for index in range(8)))
    [result] = row_leaks.judge(batch, model.layout, run, "a corner", packed_by=packing.mask)
    assert result.passed != leaks


def test_a_sequence_without_tokens_leaves_the_others_alone(tmp_path):
    proto = encoder(mask="window", head="tokens", penalty=-np.inf)
    model = files.load(exported(tmp_path, proto).graph)
    files.save(PackTokens()(model).model, tmp_path / "packed")
    feed = texts(6, 9)
    feed["attention_mask"][[0, 3]] = 0
    run = PlainSession(tmp_path / "packed/model.onnx").run
    found = encoders.run_packed(run, PackTokens().examine(model).packing, feed, few_shapes=True)
    encoders.assert_close(found, graphs.run(proto, feed)["y"], feed)


_SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "attention", "dynamo"),
    [
        ("Bert", "eager", False),
        ("Roberta", "sdpa", False),
        ("MPNet", "eager", False),
        ("ModernBert", "sdpa", True),
    ],
)
def test_it_packs_what_pytorch_exports(tmp_path, family, attention, dynamo):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    settings = {"intermediate_size": 64, "pad_token_id": encoders.PAD, "local_attention": 8}
    config = getattr(transformers, f"{family}Config")(
        **_SMALL, **settings, initializer_range=0.2, attn_implementation=attention
    )

    class Tokens(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = getattr(transformers, f"{family}Model")(config)

        def forward(self, input_ids, attention_mask):
            return self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]

    feed, dims, file = texts(9, 37, side="left"), {0: "N", 1: "S"}, tmp_path / "torch.onnx"
    dynamic = {"dynamic_shapes" if dynamo else "dynamic_axes": dict.fromkeys(feed, dims)}
    example = tuple(map(torch.from_numpy, texts(3, 9).values()))
    names = {"input_names": list(feed), "output_names": ["y"], "opset_version": 17 + dynamo}
    torch.onnx.export(Tokens().eval(), example, file, dynamo=dynamo, **names, **dynamic)
    model = files.load(exported(tmp_path, onnx.load(file)).graph)
    study = PackTokens(dialect=WEAKLY_TYPED).examine(model)
    files.save(PackTokens(dialect=WEAKLY_TYPED, study=study)(model).model, tmp_path / "packed")
    run = PlainSession(tmp_path / "packed/model.onnx").run
    found = encoders.run_packed(run, study.packing, feed, few_shapes=True)
    encoders.assert_close(found, graphs.run(file, feed)["y"], feed)


@pytest.mark.parametrize("mask", ["added", "window"])
def test_a_row_without_tokens_pools_to_zero_as_in_the_model(tmp_path, mask):
    head = "wide_mask = Unsqueeze(real, at2)  counted = Mul(h2, wide_mask)"
    proto = encoder(mask=mask, head=f"{head}  y = ReduceSum<keepdims=0>(counted, at1)")
    model, feed = Calibrated(tmp_path, proto, texts(20, 20)), texts(4, 20)
    packing = PackTokens().examine(files.load(model.export.graph)).packing
    _, packed = model.variant(CPU, pack_tokens="on")
    feed["attention_mask"][2] = 0
    slots = Packer(packing, False).pack(feed[packing.mask], 20)
    found = graphs.run(packed / "model.onnx", feed | slots)
    np.testing.assert_allclose(found["y"], graphs.run(proto, feed)["y"], atol=1e-4)


def test_a_row_without_tokens_pools_to_zero_beside_an_output_for_its_first_token(tmp_path):
    head = """wide_mask = Unsqueeze(real, at2)  counted = Mul(h2, wide_mask)
        y = ReduceSum<keepdims=0>(counted, at1)  first = Gather<axis=1>(h2, nil)"""
    proto = encoder(head=f"{head}  z = Tanh(first)", also="z")
    feed = texts(4, 20)
    feed["attention_mask"][2] = 0
    assert not packed_run(tmp_path, proto)(feed)[2].any()


_FIRST = "picked = Gather<axis=1>(h2, nil)  logits = MatMul(picked, w_head)"
_HIDING = {
    "threshold": "top = Mul(penalty, penalty)  over = Greater(SHOWN, top)  y = Cast<to=1>(over)",
    "large value": "large = Cast<to=1>(window)  huge = Pow(large, large)  y = Add(SHOWN, huge)",
    "weighed after": """limit = Mul(penalty, penalty)  over = Greater(SHOWN, limit)
        flags = Cast<to=1>(over)  whole_mask = ReduceMax(real)  y = Mul(flags, whole_mask)""",
}


@pytest.mark.parametrize("hiding", _HIDING.values(), ids=_HIDING)
def test_a_head_that_hides_what_it_reads_is_seen_through(tmp_path, hiding):
    head = f"{_FIRST}  {hiding.replace('SHOWN', 'logits')}"
    assert examined(tmp_path / "first", encoder(head=head)).kept == (0,)
    unmasked = f"mean = ReduceMean<axes=[1], keepdims=0>(h2)  {hiding.replace('SHOWN', 'mean')}"
    for name, proto in {
        "mean": encoder(head=unmasked),
        "count": encoder(
            head=hiding.replace("SHOWN", "h2").replace(" y =", " each =")
            + "  y = ReduceSum<keepdims=0>(each, at1)"
        ),
    }.items():
        with pytest.raises(Declined, match="depends on the padding"):
            examined(tmp_path / name, proto)


@pytest.mark.parametrize(
    "use",
    [
        "y = Where(is_long, unsafe, mean)",
        "gate = Cast<to=1>(is_long)  extra = Mul(gate, unsafe)  y = Add(mean, extra)",
        "low = Sub(mean, most)  gate = Relu(low)  extra = Mul(gate, unsafe)  y = Add(mean, extra)",
    ],
    ids=["chosen by length", "weighed by length", "gated by the mean"],
)
def test_a_branch_that_is_off_on_the_inputs_tried_still_counts(tmp_path, use):
    start = """wide_mask = Unsqueeze(real, at2)  counted = Mul(h2, wide_mask)
        sum = ReduceSum<keepdims=0>(counted, at1)  number = ReduceSum(real, at1)
        mean = Div(sum, number)  sixteen = Cast<to=1>(window)  most = Mul(sixteen, sixteen)
        is_long = Greater(number, most)"""
    first = encoder(head=f"{start}  unsafe = Gather<axis=1>(h2, nil)  {use}")
    assert examined(tmp_path / "first", first).kept == (0,)
    largest = encoder(head=f"{start}  unsafe = ReduceMax<axes=[1], keepdims=0>(h2)  {use}")
    with pytest.raises(Declined, match="depends on the padding"):
        examined(tmp_path / "largest", largest)


def test_a_token_that_is_picked_by_its_score_may_be_padding(tmp_path):
    head = """logits = MatMul(h2, w_head)  best = ReduceMax<axes=[2], keepdims=0>(logits)
        counted = Mul(best, real)  place = ArgMax<axis=1>(counted)
        y = GatherND<batch_dims=1>(h2, place)"""
    with pytest.raises(Declined, match="depends on the padding"):
        examined(tmp_path, encoder(head=head))


def test_a_mask_that_leaks_is_seen_behind_a_threshold_on_each_token(tmp_path):
    head = "limit = Mul(window_f, window_f)  over = Greater(h2, limit)  y = Cast<to=1>(over)"
    head = f"window_f = Cast<to=1>(window)  {head}"
    assert examined(tmp_path / "tight", encoder(head=head, has_tokens=True)).outputs == ("y",)
    with pytest.raises(Declined, match="depends on the padding"):
        examined(tmp_path / "leaky", encoder(head=head, has_tokens=True, penalty=-3.0))


_SHIFTED = """wide_mask = Unsqueeze(real, at2)  pads = Sub(one, wide_mask)
    shift = Mul(pads, penalty)  shifted = Add(h2, shift)"""


@pytest.mark.parametrize("penalty", [None, -1e4])
@pytest.mark.parametrize(
    "head",
    [
        f"{_SHIFTED}  y = ReduceMax<axes=[1], keepdims=0>(shifted)",
        f"""logits = MatMul(h2, w_head)  {_SHIFTED.replace("h2", "logits")}
        shares = Softmax<axis=1>(shifted)  weighed = Mul(h2, shares)
        y = ReduceSum<keepdims=0>(weighed, at1)""",
        """turned = Transpose<perm=[0,2,1]>(h2)  wide_mask = Unsqueeze(real, at2)
        sums = MatMul(turned, wide_mask)  y = Squeeze(sums, at2)""",
    ],
    ids=["maximum", "softmax", "product"],
)
def test_each_kind_of_masked_pooling_is_packed_exactly(tmp_path, head, penalty):
    proto = encoder(head=head, penalty=penalty)
    run = packed_run(tmp_path, proto)
    for feed in (texts(8, 40), texts(8, 40, side="left")):
        encoders.assert_close(run(feed), graphs.run(proto, feed)["y"], feed)

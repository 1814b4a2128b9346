"""Transformer blocks that are quantized whole, in the form that TensorRT fuses."""

import functools

import numpy as np
import pytest

from planforge.graph import files, queries
from planforge.graph.reference import Reference
from planforge.losses import relative_error
from planforge.precision.calibration import histogram
from planforge.precision.quantization import block_rules, blocks
from planforge.precision.sensitivity import group_errors
from planforge.precision.sensitivity.simulation import simulator
from support import block_graphs, graphs
from support.variants import TYPED, WEAKLY_TYPED, Calibrated, exported

DATA = graphs.tokens(48)
WHOLE = {"precision": "int8", "blocks": "whole"}
PAIR = ["DequantizeLinear", "QuantizeLinear"]


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    @functools.cache
    def make(spelling="eager", pre_norm=True):
        proto = block_graphs.encoder(spelling, pre_norm=pre_norm)
        return Calibrated(tmp_path_factory.mktemp("blocks"), proto, DATA)

    return make


def nodes_of(folder):
    return {node.name: node for node in files.load(folder).graph}


def trail(value, count):
    """The ops that lead to `value`, the last first."""
    node = value.producer()
    return [node.op_type, *trail(node.inputs[0], count - 1)] if count else []


def error(model, folder):
    expected = graphs.run(model.export.graph / "model.onnx", DATA)["y"]
    # A default session would fuse a GPU's Q/DQ into kernels that saturate on a CPU without VNNI.
    return relative_error(Reference(folder).run(DATA, "the data")["y"], expected)


@pytest.mark.parametrize("spelling", block_graphs.SPELLINGS)
def test_every_spelling_becomes_the_form_that_fuses(calibrated, spelling):
    model = calibrated(spelling)
    variant, folder = model.variant(WEAKLY_TYPED, **WHOLE, smoothing="0.5", calibration="mse")
    nodes = nodes_of(folder)
    for i in range(2):
        scores, mixed = nodes[f"scores{i}_node"], nodes[f"mixed{i}_node"]
        for operand in (*scores.inputs, mixed.inputs[1]):
            assert trail(operand, 5) == [*PAIR, "Transpose", "Reshape", "Add"]
        assert trail(mixed.inputs[0], 6) == [*PAIR, "Softmax", "Add", "Div", "MatMul"]
        result = nodes[f"out{i}_product_node"].inputs[0]
        assert trail(result, 5) == [*PAIR, "Reshape", "Transpose", "MatMul"]
        assert trail(nodes[f"q_all{i}_product_node"].inputs[0], 3) == [*PAIR, "LayerNormalization"]
    assert variant.precision_share["int8"] > 0.99
    weighted = model.variant(WEAKLY_TYPED, precision="int8", smoothing="0.5")[1]
    assert error(model, folder) < 1.5 * error(model, weighted) < 0.15


def test_fp8_has_the_same_places_with_the_scale_ahead_of_them(calibrated):
    model = calibrated("dynamo_sdpa")
    nodes = nodes_of(model.variant(TYPED, precision="fp8", blocks="whole")[1])
    query, keys = nodes["scores0_node"].inputs
    assert (trail(query, 3), trail(keys, 4)) == ([*PAIR, "Mul"], [*PAIR, "Transpose", "Reshape"])
    assert trail(nodes["mixed0_node"].inputs[0], 5) == [*PAIR, "Softmax", "Add", "MatMul"]
    assert query.producer().inputs[0].dtype.name == "FLOAT8E4M3FN"
    assert error(model, model.variant(TYPED, precision="fp8", blocks="whole")[1]) < 0.25


@pytest.mark.extended
@pytest.mark.parametrize(("pre_norm", "last"), [(True, "x1_node"), (False, "down0_sum_node")])
def test_residuals_are_a_knob(calibrated, pre_norm, last):
    model = calibrated(pre_norm=pre_norm)
    folders = [
        model.variant(WEAKLY_TYPED, **WHOLE, smoothing="0.5", residuals=value)[1]
        for value in ("off", "on")
    ]
    off, on = map(nodes_of, folders)
    assert trail(on[last].inputs[1], 2) == PAIR != trail(off[last].inputs[1], 2)
    assert len(on) - len(off) == 4 * len(PAIR)
    assert all(error(model, folder) < 0.15 for folder in folders)


@pytest.mark.extended
@pytest.mark.parametrize("activation", block_graphs.ACTIVATIONS)
def test_outliers_after_the_activation_are_split_with_no_new_node(tmp_path, activation):
    proto = block_graphs.encoder(blocks=1, activation=activation, outlier=200)
    model = Calibrated(tmp_path, proto, DATA)
    plain, split = (model.variant(WEAKLY_TYPED, **WHOLE, smoothing=s)[1] for s in ("off", "0.5"))
    source, weights = nodes_of(split)["down0_product_node"].inputs
    if activation == "tanh":  # it is no ReLU far from zero, so it is smoothed
        assert (trail(source, 4), weights.shape[0]) == ([*PAIR, "Mul", "Tanh"], 64)
    else:
        assert source.producer().inputs[0].producer().inputs[0].name == "active0"
        assert weights.shape[0] == 128
        assert error(model, split) < error(model, plain) / 2


def test_one_token_leaves_the_last_attention_its_quantizer(calibrated):
    model = calibrated()
    plain, narrow = (model.variant(WEAKLY_TYPED, **WHOLE, one_token=v)[1] for v in ("off", "on"))
    source = nodes_of(narrow)["out1_product_node"].inputs[0]
    assert trail(source, 6) == [*PAIR, "Gather", *PAIR, "Reshape"]
    assert error(model, narrow) == pytest.approx(error(model, plain), rel=0.01)


@pytest.mark.parametrize("pinned", ["up0_product_node", "p0_node", "scores0_node"])
def test_a_node_that_stays_high_takes_its_whole_block_along(calibrated, pinned):
    variant, folder = calibrated().variant(WEAKLY_TYPED, {"fp32": [pinned]}, **WHOLE)
    products = [node for node in nodes_of(folder).values() if node.op_type == "MatMul"]
    low = [queries.made_by(n.inputs[1], "DequantizeLinear") is not None for n in products[:16]]
    assert low == [False] * 8 + [True] * 8
    assert variant.kept_high["down0_product_node"] == f"fp16: {pinned} of its block stays high"


@pytest.mark.extended
def test_the_ladder_takes_out_whole_blocks(calibrated):
    model = calibrated()
    with simulator(model.rewriter(WEAKLY_TYPED), model.export.graph, "int8") as simulation:
        knobs = group_errors.best_knobs(simulation, model.samples, "int8", model.facts.traits)
        ladder = group_errors.measure(simulation, model.samples, "int8", knobs)
    assert knobs["blocks"] == "whole"
    groups = sorted(group.nodes for group in ladder.groups if len(group.nodes) > 1)
    names = "q_all k_all v_all out up down".split()
    assert groups == [tuple(f"{name}{i}_product_node" for name in names) for i in range(2)]
    assert all(group.error > 0 for group in ladder.groups)


def test_blocks_none_quantizes_only_what_lies_outside_them(calibrated):
    nodes = nodes_of(calibrated().variant(WEAKLY_TYPED, precision="int8", blocks="none")[1])
    readers = {n.name for n in nodes.values() for v in n.inputs if queries.made_by(v, PAIR[0])}
    assert readers == {"y_node"}


@pytest.mark.parametrize("method", ["mse", "percentile"])
def test_a_smoothed_tensor_is_clipped_where_its_own_histogram_would_clip_it(method):
    rng = np.random.default_rng(0)
    values = (rng.standard_t(5, (40000, 32)) * np.geomspace(0.05, 40, 32)).astype(np.float32)
    peaks, divisors = np.abs(values).max(0), np.geomspace(0.1, 30, 32).astype(np.float32)
    merged = histogram.merge_channels(histogram.count_channels(values), peaks, divisors)
    peak = float((peaks / divisors).max())
    exact = histogram.threshold(histogram.count(values / divisors), peak, method, 127)
    assert exact < 0.8 * peak
    assert histogram.threshold(merged, peak, method, 127) == pytest.approx(exact, rel=0.1)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("width", "head", "tokens", "longest", "obstacle"),
    [
        (768, 64, 32 * 197, 197, ""),
        (768, 64, 32 * 128, 128, "4096 tokens a call"),
        (384, 64, 8 * 257, 257, "width of 384"),
        (768, 64, 197, 197, "197 tokens a call"),
        (768, 128, 32 * 128, 128, "heads of 16, 32 or 64"),
        (768, 64, 32 * 128, 1024, "512 tokens"),
    ],
)
def test_whole_blocks_are_expected_to_win_only_where_they_did(
    tmp_path, width, head, tokens, longest, obstacle
):
    proto = block_graphs.encoder(blocks=1, width=width, head=head, length="S")
    found = blocks.find(files.load(exported(tmp_path, proto).graph))
    work = {site.name: tokens * width**2 for site in found[0].sites}
    told = block_rules.obstacle(found, work, longest)
    assert obstacle in told
    assert bool(told) == bool(obstacle)
    assert block_rules.guess(found, work) == ("weighted" if head == 128 else "whole")


def test_products_of_flattened_tokens_belong_to_their_blocks(tmp_path):
    proto = block_graphs.encoder(flattened=True)
    found = blocks.find(files.load(exported(tmp_path, proto).graph))
    assert [len(block.sites) for block in found] == [6, 6]

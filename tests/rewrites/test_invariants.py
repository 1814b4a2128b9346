"""The rewrite that stores what is the same for every sample."""

import numpy as np
import onnx
import pytest

from planforge.losses import relative_error
from support import graphs
from support.variants import Calibrated, run_exactly

FEED = {"x": graphs.normal(24, 12, 16)}


def folded(folder, proto, precision="fp32", tolerance=1e-5):
    """The traits, and the ops that are left. Checks the outputs at several batch sizes."""
    model = Calibrated(folder, proto, FEED)
    _, variant = model.variant(precision=precision, fold_invariants="on")
    for size in (1, 2, 5):
        feed = {"x": FEED["x"][:size]}
        pairs = zip(run_exactly(variant, feed), graphs.run(proto, feed).values(), strict=True)
        for actual, expected in pairs:
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            assert relative_error(actual.astype(float), expected.astype(float)) <= tolerance
    return model.facts.traits, {n.op_type for n in onnx.load(variant / "model.onnx").graph.node}


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3), ("bf16", 0.03)]
)
def test_a_position_encoding_is_stored(tmp_path, precision, tolerance):
    traits, ops = folded(tmp_path, graphs.positions(), precision, tolerance)
    assert "fold_invariants" in traits
    assert not ops & {"CumSum", "Sin", "Cos", "Div", "Reshape"}


@pytest.mark.parametrize("axis", [0, -3])
def test_a_sum_over_the_samples_stays(tmp_path, axis):
    traits, ops = folded(tmp_path, graphs.positions(axis))
    assert "fold_invariants" not in traits
    assert {"CumSum", "Sin"} <= ops


def test_what_depends_on_the_input_stays(tmp_path):
    masking = """peaks = ReduceMax<axes=[2], keepdims=0>(x)
                 grown = Exp(peaks)
                 mask = Reshape(grown, grid)"""
    traits, ops = folded(tmp_path, graphs.positions(masking=masking))
    assert "fold_invariants" not in traits
    assert {"CumSum", "Sin"} <= ops


def ramps(body, output, **weights):
    """`ramp` is 1, 2, 3, 4 for each sample, and `body` makes `z` of it."""
    return graphs.model(
        f"""ramps (float[N,12,16] x) => (float[N,12,16] y, {output} z) {{
            count = Shape<end=1>(x)
            grid = Concat<axis=0>(count, four)
            ones = Expand(one, grid)
            ramp = CumSum(ones, axis)
            y = Relu(x)
            {body}
        }}""",
        one=1.0,
        four=[4],
        axis=1,
        **weights,
    )


@pytest.mark.parametrize(
    ("body", "output", "left"),
    [
        ("z = Transpose(ramp)", "float[4,N]", set()),
        ("z = Cast<to=7>(ramp)", "int64[N,4]", set()),
        (
            "target = Concat<axis=0>(four, count)  z = Reshape(ramp, target)",
            "float[4,N]",
            {"Reshape"},
        ),
        ("n = Cast<to=1>(count)  z = Mul(ramp, n)", "float[N,4]", {"Mul"}),
        (
            "noise = RandomUniformLike<low=2.0, high=2.0>(ramp)  z = Mul(ramp, noise)",
            "float[N,4]",
            {"Mul", "Reshape"},  # the second is the equal noise's
        ),
    ],
)
def test_folding_stops_where_the_batch_size_or_chance_comes_in(tmp_path, body, output, left):
    _, ops = folded(tmp_path, ramps(body, output))
    assert ops & {"CumSum", "Transpose", "Reshape", "Mul"} == left


def test_a_large_integer_is_not_rounded(tmp_path):
    body = "many = Expand(large, grid)  steps = Cast<to=7>(ramp)  z = Add(many, steps)"
    proto = ramps(body, "int64[N,4]", large=2**60 + 1)
    _, variant = Calibrated(tmp_path, proto, FEED).variant(fold_invariants="on")
    actual, expected = (graphs.run(one, FEED)["z"] for one in (variant / "model.onnx", proto))
    np.testing.assert_array_equal(actual, expected)


def test_a_table_of_strings_is_left_alone(tmp_path):
    body = "zeros = Expand(zero, count)  names = Gather(table, zeros)  z = Cast<to=1>(names)"
    proto = ramps(body, "float[N]", zero=0, table=np.array(["1.5", "many"], object))
    assert "fold_invariants" not in Calibrated(tmp_path, proto, FEED).facts.traits

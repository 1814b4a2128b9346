"""Random ops: equal noise for the gates, and real noise for the release."""

import numpy as np
import onnx
import pytest

from planforge.graph import files, noise, outline
from planforge.losses import relative_error
from planforge.variants.writer import VariantWriter
from support import graphs
from support.variants import CPU, TYPED, WEAKLY_TYPED, Calibrated, exported

ONES = {"x": np.ones((2, 4000), np.float32)}
LOOP = """y = Loop(four, yes, x) <body = b (int64 i, bool go, float[N,W] sum)
    => (bool more, float[N,W] next) {
    more = Identity(go) e = RandomNormalLike(x) next = Add(sum, e) }>"""
BRANCH = """peak = ReduceMax<keepdims=0>(x) flag = Cast<to=9>(peak) y = If(flag) <
    then_branch = a () => (float[N,W] t) { t = RandomUniformLike(x) },
    else_branch = b () => (float[N,W] e) { e = Neg(x) }>"""
# Each with the mean and the standard deviation of its result.
DRAWS = {
    "y = RandomNormalLike<mean=2.0, scale=3.0>(x)": (2, 3),
    "y = RandomUniformLike<low=-1.0, high=5.0>(x)": (2, 3**0.5),
    "e = RandomNormal<shape=[1,4000]>() y = Mul(x, e)": (0, 1),
    "e = RandomUniform<shape=[4000], dtype=11>() f = Cast<to=1>(e) y = Mul(x, f)": (0.5, 12**-0.5),
    "a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)": (0, 2**0.5),
    "p = Mul(x, fifth) y = Bernoulli(p)": (0.2, 0.4),
    "y = Dropout(x, fifth, yes)": (1, 0.5),
    "d, m = Dropout(x, fifth, yes) y = Cast<to=1>(m)": (0.8, 0.4),
    "l = MatMul(x, odds) c = Multinomial<sample_size=4000>(l) y = Cast<to=1>(c)": (0.8, 0.4),
    LOOP: (1, 2),
    BRANCH: (0.5, 12**-0.5),
}


def drawing(body):
    odds = np.tile(np.log([0.2, 0.8]) / 4000, (4000, 1))
    text = f"g (float[N,W] x) => (float[N,W] y) {{ {body} }}"
    return graphs.model(text, fifth=0.2, yes=True, four=4, odds=odds)


@pytest.mark.parametrize("body", DRAWS, ids=range(len(DRAWS)))
def test_both_kinds_of_noise_have_the_ops_distribution(tmp_path, body):
    export = exported(tmp_path, drawing(body))
    facts, model = export.facts(), files.load(export.graph)
    assert "random" in facts.traits and not any(map(noise.is_random, model.graph.all_nodes()))
    equal = graphs.run(export.graph / "model.onnx", ONES)["y"]
    alone = graphs.run(export.graph / "model.onnx", {"x": ONES["x"][:1]})["y"]
    np.testing.assert_array_equal(equal[1:], alone)
    noise.restore(model, facts.random_nodes)
    files.save(model, tmp_path / "real")
    onnx.checker.check_model(tmp_path / "real" / "model.onnx", full_check=True)
    assert sum(map(noise.is_random, model.graph.all_nodes())) == len(facts.random_nodes)
    real = graphs.run(tmp_path / "real" / "model.onnx", ONES)["y"]
    mean, deviation = DRAWS[body]
    for values in (equal, real):
        assert abs(values.mean() - mean) < 0.1 * deviation
        assert abs(values.std() - deviation) < 0.1 * deviation
    assert not np.array_equal(equal, real)


def test_padding_moves_no_noise(tmp_path):
    text = "g (float[N,4,T] x) => (float[N,4,T] y) { y = RandomNormalLike(x) }"
    file = exported(tmp_path, graphs.model(text, 9)).graph / "model.onnx"
    short, long = (graphs.run(file, {"x": graphs.normal(2, 4, n)})["y"] for n in (5, 9))
    np.testing.assert_array_equal(short, long[..., :5])
    assert len(np.unique(long[0])) == 36


def test_noise_of_unknown_rank(tmp_path):
    text = "g (float[N,1,T] x) => (float[N,T] y) { s = Squeeze(x) y = RandomNormalLike(s) }"
    model = graphs.model(text)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    file = exported(tmp_path, model).graph / "model.onnx"
    drawn = graphs.run(file, {"x": graphs.normal(2, 1, 4000)})["y"]
    assert drawn.shape == (2, 4000) and abs(drawn.std() - 1) < 0.1


def test_dropout_outside_training_is_not_random(tmp_path):
    text = "g (float[N,4] x) => (float[N,4] y) { y = Dropout(x, half, no) }"
    facts = exported(tmp_path, graphs.model(text, half=0.5, no=False)).facts()
    assert not facts.random_nodes and "random" not in facts.traits


@pytest.mark.parametrize(
    ("dialect", "precision"),
    [(CPU, "fp32"), (CPU, "int8"), (TYPED, "fp16"), (WEAKLY_TYPED, "fp16")],
)
def test_the_shipped_variant_differs_only_in_its_generator(tmp_path, dialect, precision):
    text = """g (float[N,32] x) => (float[N,32] y) {
        e = RandomNormalLike<seed=3.0>(x)
        h = MatMul(e, w)
        y = Add(h, x)
    }"""
    proto = graphs.model(text, w=graphs.normal(32, 32))
    model = Calibrated(tmp_path, proto, {"x": graphs.normal(24, 32)})
    knobs, feed = {"precision": precision, "static_shapes": "on"}, {"x": graphs.normal(8, 32)}
    variant, gated = model.variant(dialect, fixed_dims={"N": 8}, **knobs)
    writer = VariantWriter(model.export, model.rewriter(dialect), {}, {"N": 8}, with_noise=True)
    assert (
        writer(knobs, tmp_path / "real").precision_share
        == variant.precision_share
        == {precision: 1}
    )
    ours, real = (outline.wiring(files.load(folder)) for folder in (gated, tmp_path / "real"))
    assert [ours[name].split("[")[0] for name in ours.keys() - real.keys()] == ["Gather"]
    assert all(ours[name] == real[name] for name in ours.keys() & real.keys())
    for folder, source in ((gated, model.export.graph / "model.onnx"), (tmp_path / "real", proto)):
        actual, expected = (graphs.run(one, feed)["y"] for one in (folder / "model.onnx", source))
        assert relative_error(actual, expected) < (0.2 if precision == "int8" else 0.01)

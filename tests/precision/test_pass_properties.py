"""Every pass leaves a valid graph that computes about the same, on graphs drawn from a seed."""

import numpy as np
import pytest

from planforge.losses import relative_error
from planforge.precision.recipe import Recipe
from planforge.precision.sensitivity.simulation import simulator
from support import graphs
from support.variants import CPU, TYPED, WEAKLY_TYPED, Calibrated

STEPS = [
    "{y} = Conv<pads=[1,1,1,1]>({a}, kernel, bias)",
    "{y} = ConvTranspose<pads=[1,1,1,1]>({a}, kernel)",
    "{y} = Relu({a})",
    "{y} = Tanh({a})",
    "{y} = Add({a}, {b})",
    "{y} = Add({a}, {a})",
    "{y} = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({a})",
    "{y} = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>({a})",
    "{y} = Softmax<axis=1>({a})",
    "{y}_s = Shape({b})  {y} = Reshape({a}, {y}_s)",
    "{y}_t = Transpose<perm=[0,3,2,1]>({a})  {y}_m = MatMul({y}_t, matrix)"
    "  {y} = Transpose<perm=[0,3,2,1]>({y}_m)",
]
TOLERANCES = {"fp16": 0.01, "bf16": 0.05, "int8": 0.15, "fp8": 0.2, "int4": 0.3}


def random_model(seed):
    rng, lines = np.random.default_rng(seed), []
    for index, step in enumerate(rng.permutation([0, 10, *rng.integers(len(STEPS), size=6)])):
        lines.append(
            STEPS[step].format(y=f"v{index + 1}", a=f"v{index}", b=f"v{rng.integers(index + 1)}")
        )
    lines.append("y = Add(v8, v0)")
    shape = "float[N,64,3,3]"
    return graphs.model(
        f"g ({shape} v0) => ({shape} y, {shape} v{rng.integers(1, 8)}) {{ {' '.join(lines)} }}",
        opset=int(rng.choice([13, 17, 18, 21])),
        kernel=graphs.normal(64, 64, 3, 3, scale=0.04),
        bias=graphs.normal(64, scale=0.1),
        matrix=graphs.normal(64, 64, scale=0.12),
    )


@pytest.mark.parametrize("seed", range(10))
def test_every_precision_on_every_backend(tmp_path, seed):
    proto, feed = random_model(seed), {"v0": graphs.normal(40, 64, 3, 3)}
    model, expected = Calibrated(tmp_path, proto, feed), graphs.run(proto, feed)["y"]
    for dialect in (TYPED, WEAKLY_TYPED, CPU):
        for precision in dialect.precisions[1:]:
            variant, folder = model.variant(dialect, precision=precision)  # which checks it in full
            assert variant.precision_share[precision] > 0
            if dialect is CPU:
                actual = graphs.run(folder / "model.onnx", feed)["y"]
            else:
                with (
                    simulator(model.rewriter(dialect), model.export.graph, precision) as simulation,
                    simulation.load(Recipe(precision)) as simulated,
                ):
                    actual = simulated.run(feed, "")["y"]
            assert 0 < relative_error(actual, expected) < TOLERANCES[precision]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("knob", ["fused_attention", "transformer_fusions", "static_shapes"])
def test_rewrites_keep_the_outputs(tmp_path, knob, precision):
    feed = graphs.tokens(8)
    model = Calibrated(tmp_path, graphs.transformer(), graphs.tokens(40))
    plain, rewritten = (
        model.variant(CPU, fixed_dims={"N": 8}, precision=precision, **{knob: value})[1]
        / "model.onnx"
        for value in ("off", "on")
    )
    sign = {"fused_attention": b"MultiHeadAttention", "transformer_fusions": b"SkipLayerNorm"}.get(
        knob
    )
    if sign:
        assert (sign in plain.read_bytes(), sign in rewritten.read_bytes()) == (False, True)
    else:
        with pytest.raises(Exception, match="Expected: 8"):
            graphs.run(rewritten, graphs.tokens(2))
    actual, expected = (graphs.run(path, feed)["hidden"] for path in (rewritten, plain))
    assert relative_error(actual, expected) < {"fp32": 1e-5, "fp16": 5e-3, "int8": 2e-2}[precision]

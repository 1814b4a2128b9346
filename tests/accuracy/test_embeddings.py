"""Gates on embeddings: strict on what is used, and blind to what is only rounding."""

import numpy as np
import pytest

from planforge.accuracy.gate import Gate
from planforge.accuracy.settings import CheckSettings, GateSettings
from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from planforge.release import wording
from planforge.shapes.signature import Signature, TensorSpec
from support.graphs import normal
from support.judging import failed, judge


@pytest.mark.parametrize(("smallest", "passes"), [(0.09, True), (0.002, False)])
def test_the_least_of_many_channels_stands_alone_only_beyond_a_gap(smallest, passes):
    scales = np.append(np.linspace(0.11, 1, 383), smallest)
    expected = np.sign(normal(40, 384)) * scales
    actual = expected + 0.02 * normal(40, 384, seed=1)
    checks = {"relative": CheckSettings(limit=0.1)}
    assert (not failed(judge({"y": actual}, {"y": expected}, checks))) == passes


@pytest.mark.parametrize(("pooling", "failures"), [("mean", set()), ("none", {"embedding"})])
def test_one_wrong_token_shows_without_pooling(pooling, failures):
    expected = normal(40, 60, 32) + 2 * normal(32, seed=1)
    actual = expected.copy()
    actual[3, 7] *= -1
    checks = {"embedding": CheckSettings(limit=0.99, pooling=pooling, axis=-1)}
    results = judge({"y": actual}, {"y": expected}, checks)
    assert failed(results) == failures
    assert ("pooled" in wording.gate_name(results[0])) == (pooling == "mean")


@pytest.mark.parametrize(
    ("limit", "usual", "at_corner", "passes"),
    [
        (0.99, 0.06, 0.27, True),
        (0.99, 0.06, 0.4, False),  # over six times the usual error
        (0.99, 0.1, 0.5, False),  # beyond what the worst embedding may have
        (0.999, 0.04, 0.2, False),
        (0.99, 0.001, 0.05, False),  # an accurate engine has no such excuse
    ],
)
def test_a_corners_pooled_vector_may_be_as_bad_as_the_worst_sample(limit, usual, at_corner, passes):
    signature = Signature((), (TensorSpec("y", "float32", ("batch", 32)),))
    gate = Gate.of(GateSettings({"embedding": CheckSettings(limit=limit)}), signature, Layout())

    def scores(gate, count, error):
        expected = np.sign(normal(count, 32))
        actual = expected + error * np.sign(normal(count, 32, seed=1))
        batch = Sample({"x": np.arange(count)}, (Row(""),) * count, expected={"y": expected})
        return gate.measure([batch], lambda _: {"y": actual})

    corners = gate.for_corners(scores(gate, 40, usual))
    assert (not failed(corners.judge(scores(corners, 1, at_corner), "min", "int8"))) == passes

"""Each task's score, on cases small enough to work out by hand."""

import numpy as np
import pytest

from planforge.accuracy.gate import Gate
from planforge.accuracy.settings import CheckSettings, GateSettings
from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from planforge.errors import ConfigError
from planforge.shapes.signature import Signature, TensorSpec
from support.judging import judge

imports_a_library = pytest.mark.extended


def scored(metric, actual, expected, labels=None, **settings):
    sides = ({"y": np.array(side, np.float32)} for side in (actual, expected))
    return judge(*sides, {metric: CheckSettings(**settings)}, labels=labels)[0]


@imports_a_library
def test_an_entity_counts_only_if_all_of_it_is_found():
    ours, theirs = np.eye(3)[[[1, 0, 0, 1]]], np.eye(3)[[[1, 2, 0, 1]]]
    names = ("O", "B-X", "I-X")
    assert scored("entities", ours, theirs, names=names).value == 0.5
    found = scored("entities", ours, theirs, [[1, 0, 0, -100]], names=names)
    assert (found.value, found.reference) == (1, 0)


@imports_a_library
def test_word_errors_are_counted_against_the_transcript():
    ours, theirs = np.eye(4)[[[2, 1, 2, 1, 2]]], np.eye(4)[[[2, 1, 3, 1, 2]]]
    found = scored("wer", ours, theirs, ["A b, a b."], names=tuple("_|AB"))
    assert (found.value, found.reference, found.passed) == (0.5, 0.75, False)
    assert not scored("wer", ours * 0, theirs * 0, names=tuple("_|AB")).passed


@imports_a_library
def test_miou_skips_unlabelled_pixels():
    ours, theirs = np.eye(2)[[[0, 1, 1, 1]]], np.eye(2)[[[0, 0, 1, 0]]]
    found = scored("miou", ours, theirs, [np.repeat([0, 0, 1, 255], 2)], axis=-1)
    assert (found.value, found.reference) == (0.5, 1)


@imports_a_library
def test_scores_are_held_to_their_order():
    assert scored("scores", [1, 3, 2, 4], [1, 2, 3, 40]).value == pytest.approx(0.8)


def test_psnr_is_in_decibels():
    ramp = np.linspace(0, 2, 12).reshape(1, 3, 4)
    found = scored("psnr", ramp + 0.02, ramp)
    assert (found.value, found.passed) == (pytest.approx(40, abs=0.01), True)
    assert not scored("psnr", ramp + 0.02, ramp, floor=41).passed
    with pytest.raises(ConfigError, match="set `floor` instead"):
        scored("psnr", ramp, ramp, limit=0.99)


@imports_a_library
def test_a_corners_score_near_zero_is_measured_against_the_samples():
    def drifts(gate, values, error):
        y, rows = np.array(values, np.float32)[:, None], tuple(Row(str(v)) for v in values)
        return gate.measure([Sample({"x": y}, rows, expected={"y": y})], lambda _: {"y": y + error})

    signature = Signature((), (TensorSpec("y", "float32", ("N", 1)),))
    gate = Gate.of(GateSettings({"scores": CheckSettings()}), signature, Layout())
    gate = gate.for_corners(drifts(gate, [-11, -10, 9], 0.125))
    for error, passes in ((0.25, True), (0.5, False)):
        assert all(r.passed for r in gate.judge(drifts(gate, [0.2], error), "max")) == passes

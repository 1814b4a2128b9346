"""A gate checks what was asked, on every element, or says why it cannot."""

import numpy as np
import pytest

from planforge.accuracy.gate import Gate
from planforge.accuracy.settings import CheckSettings, DetectionSettings, GateSettings
from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from planforge.errors import ConfigError
from planforge.shapes.signature import Signature, TensorSpec
from support import graphs
from support.judging import failed, judge


@pytest.mark.parametrize(
    ("key", "check"),
    [
        ("k", CheckSettings("classification", k=5)),
        ("k", CheckSettings("f1", k=2)),
        ("atol", CheckSettings("lInf", 1, atol=0.1)),
        ("atol", CheckSettings("l0", 1, atol=-1)),
        ("pooling", CheckSettings("cosine", 1, pooling="first")),
        ("floor", CheckSettings("l1", 1, floor=0.5)),
        ("floor", CheckSettings("top_k", floor=90)),
        ("axis", CheckSettings("relative", 1, axis=1)),
        ("axis", CheckSettings("f1", axis=2)),
        ("axis", CheckSettings("f1", axis=0)),
        ("function", CheckSettings("f1", function="a:b")),
        ("slice", CheckSettings("detection", slice=":4")),
        ("output", CheckSettings("detection", output="y")),
        ("detection", CheckSettings("rank", detection=DetectionSettings(iou=0.5))),
        ("detection.iou", CheckSettings("detection", detection=DetectionSettings(iou=0))),
        ("limit", CheckSettings("l1", float("nan"))),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(key, check):
    outputs = {"y": graphs.normal(2, 8)}
    with pytest.raises(ConfigError, match=f"gate.checks.own.{key} = "):
        judge(outputs, outputs, {"own": check})


@pytest.mark.parametrize(
    "checks",
    [
        {"a": CheckSettings("lInf", 9, slice=":4"), "b": CheckSettings("l1", 9, slice="2:7")},
        {"classification": CheckSettings(slice=":7")},
        {"embedding": CheckSettings(slice=":7")},
    ],
)
def test_what_slices_leave_gets_the_default(checks):
    y = graphs.normal(40, 8)
    assert not failed(judge({"y": y}, {"y": y}, checks))
    assert failed(judge({"y": y * np.float32([1] * 7 + [1.02])}, {"y": y}, checks)) == {"relative"}


def test_a_slice_keeps_its_own_limit_beside_a_default_of_the_same_name():
    y, off = graphs.normal(40, 8), np.float32([1] * 4 + [0] * 4)
    for limit, error, names in ((1e-6, 1e-4, {"relative"}), (0.2, 0.1, set())):
        checks = {"relative": CheckSettings(limit=limit, slice=":4")}
        results = judge({"y": y * (1 + error * off)}, {"y": y}, checks)
        assert [result.check for result in results] == ["relative", "default relative"]
        assert failed(results) == names


def test_a_written_limit_or_floor_holds_without_labels():
    y = np.tile(np.float32([[1, 0.99], [1, 0]]), (100, 1))
    actual = y.copy()
    actual[:8:2, 1] = 1.01
    for check, names in (
        (CheckSettings(), set()),
        (CheckSettings(limit=0.99), {"classification"}),
        (CheckSettings(floor=0.99), {"classification"}),
    ):
        assert failed(judge({"y": actual}, {"y": y}, {"classification": check})) == names


def test_an_own_relative_check_replaces_the_drift():
    y, checks = graphs.normal(40, 8), {"top_k": CheckSettings()}
    assert failed(judge({"y": 2 * y}, {"y": y}, checks)) == {"median_drift"}
    assert not failed(judge({"y": 2 * y}, {"y": y}, checks | {"relative": CheckSettings(limit=2)}))


@pytest.mark.parametrize("mask", [-100, -1e4, -1e9, np.finfo("f").min, -np.inf])
@pytest.mark.parametrize("checks", [{}, {"cosine": CheckSettings(limit=1e-4)}])
def test_a_mask_that_moves_hides_nothing(mask, checks):
    y, masked = graphs.normal(30, 24), np.arange(24) > np.arange(30)[:, None] % 12 + 8
    expected, noise = {"y": np.where(masked, np.float32(mask), y)}, graphs.normal(30, 24, seed=1)
    for error, is_wrong in ((1e-3, False), (0.03, True)):
        actual = {"y": np.where(masked, np.float32(mask), y + error * noise)}
        assert bool(failed(judge(actual, expected, checks))) == is_wrong


@pytest.mark.parametrize("scales", [[600] * 4 + [1] * 4, [1] * 7 + [0.01], 4.0 ** np.arange(8)])
def test_large_channels_hide_no_small_one(scales):
    y = graphs.normal(60, 8) * np.float32(scales)
    assert not failed(judge({"y": y.astype("e").astype("f")}, {"y": y}))
    actual = y.copy()
    actual[7, np.argmin(scales)] += min(scales)
    assert failed(judge({"y": actual}, {"y": y})) == {"relative"}


@pytest.mark.parametrize("offsets", [[300], [100, 200, 400]])
def test_an_offset_hides_no_signal(offsets):
    y = graphs.normal(60, len(offsets)) + np.float32(offsets)
    assert not failed(judge({"y": y.astype("e").astype("f")}, {"y": y}))
    assert failed(judge({"y": 0 * y + np.float32(offsets)}, {"y": y})) == {"relative"}


def test_an_output_that_hardly_varies_may_be_rounded():
    for y in (np.full((60, 2), 300.1, "f"), 0.9993 + graphs.normal(60, 2) / 1e5):
        assert not failed(judge({"y": y.astype("e").astype("f")}, {"y": y}))


def test_rare_classes_and_dead_channels_raise_no_alarm():
    x, noise = graphs.normal(300, 16) - np.arange(16) / 4, graphs.normal(300, 16, seed=1) / 1000
    for model in (lambda x: np.maximum(x + 1, 0), lambda x: 1 / (1 + np.exp(-2 * x))):
        assert not failed(judge({"y": model(x + noise)}, {"y": model(x)}))


def test_the_axis_of_the_classes_is_known_or_asked_for():
    y = graphs.normal(20, 5, 4, 7)
    shifted = y + np.float32(0.3 * np.arange(5))[:, None, None]  # only the classes change

    def agreement(**given):
        checks = {"top_k": CheckSettings(axis=given.pop("axis", None))}
        return judge({"y": shifted}, {"y": y}, checks, **given)[0].value

    with pytest.raises(ConfigError, match=r"top_k.axis.*\[5, 4, 7\]"):
        agreement()
    right = np.mean(shifted.argmax(1) == y.argmax(1))
    assert agreement(axis=1) == agreement(axis=-3) == agreement(labels=y.argmax(1)) == right < 0.9


@pytest.mark.parametrize("metric", ["classification", "embedding"])
@pytest.mark.parametrize(
    ("given", "dims", "axis"),
    [
        (("int64", ("N", 6)), ("N", 6, 5), -1),
        (("float32", ("N", "T", 3)), ("N", "T", 5), -1),
        (("float32", ("N", 3, "T")), ("N", 6, "frames"), -2),
    ],
)
def test_the_signature_can_leave_one_axis(metric, given, dims, axis):
    signature = Signature((TensorSpec("x", *given),), (TensorSpec("y", "float32", dims),))
    y, rows = graphs.normal(2, 6, 5), (Row("a"), Row("b"))
    batch = Sample({"x": np.arange(2)}, rows, expected={"y": y})

    def value(axis):
        gate = Gate.of(GateSettings({metric: CheckSettings(axis=axis)}), signature, Layout())
        return gate.measure([batch], lambda _: {"y": y + graphs.normal(2, 6, 5, seed=1)})[0].value

    assert value(None) == value(axis) != value(-3 - axis)


def yolo(boxes, scores, axis=None):
    detection = DetectionSettings("y", "y", None, None, boxes, scores, activation="none")
    return {"detection": CheckSettings(axis=axis, detection=detection)}


def head(best):
    """[batch, 4 + 6 classes, 50 candidates]."""
    y = np.abs(graphs.normal(4, 10, 50)) * np.float32([100] * 4 + [0.01] * 6)[:, None]
    y[:, 5, 30] = best
    return y


def test_a_head_with_its_numbers_first_is_read_right_or_refused():
    y = head(0.9)
    blind = {"y": y * np.float32([1] * 4 + [0] * 6)[:, None]}
    for axis in (None, 1):
        assert not failed(judge({"y": y}, {"y": y}, yolo(":4", "4:", axis)))
        assert judge(blind, {"y": y}, yolo(":4", "4:", axis))[0].value == 0
        with pytest.raises(ConfigError, match="':4' and '4:'"):
            judge(blind, {"y": y}, yolo("..., :4", "..., 4:", axis))
    other_rows = {"y": y * np.float32([1] * 8 + [2] * 2)[:, None]}
    assert failed(judge(other_rows, {"y": y}, yolo(":4", "4:8"))) == {"relative"}


def test_a_corner_without_detections_is_still_compared():
    signature = Signature((), (TensorSpec("y", "float32", ("N", 10, 50)),))
    gate = Gate.of(GateSettings(yolo(":4", "4:")), signature, Layout()).for_corners([])
    y = head(0.2)
    corner = Sample({"x": np.arange(4)}, (Row(""),) * 4, expected={"y": y})
    for actual, names in ((1.001 * y, set()), (0 * y, {"drift", "median_drift"})):
        results = gate.judge(gate.measure([corner], lambda _, a=actual: {"y": a}), "max")
        assert (len(results), failed(results)) == (2, names)


def test_a_scalar_and_an_empty_output_are_compared():
    gate = Gate.of(GateSettings(), Signature((), (TensorSpec("y", "float32", None),)), Layout())
    for y, names in ((np.array(100, "f"), {"relative"}), (np.zeros((1, 0, 3), "f"), set())):
        batch = Sample({"x": np.arange(1)}, (Row(""),), expected={"y": y})
        scores = gate.measure([batch], lambda _, y=y: {"y": np.asarray(2 * y)})
        assert failed(gate.judge(scores, "acceptance")) == names

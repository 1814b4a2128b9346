import numpy as np
import pytest

from planforge.accuracy.gate import Gate
from planforge.accuracy.settings import CheckSettings, GateSettings
from planforge.data.batches.layout import Layout
from planforge.errors import ConfigError
from planforge.shapes.signature import Signature, TensorSpec
from support.judging import judge

METRICS = ["l0", "l1", "l2", "lInf", "cosine", "relative"]


@pytest.mark.parametrize(
    ("metric", "value"),
    [("l0", 0.5), ("l1", 2), ("l2", 8), ("lInf", 4), ("cosine", 0.4), ("relative", 0.8)],
)
def test_each_metric_reports_its_worst_sample(metric, value):
    expected = {"y": [[3.0, 4.0]] * 3}
    actual = {"y": [[3.0, 4.0], [3.0, 0.0], [3.0, 4.0]]}
    for limit, passes in ((value * 1.01, True), (value * 0.99, False)):
        [result] = judge(actual, expected, {metric: CheckSettings(limit=limit)})
        assert (result.value, result.passed) == (pytest.approx(value), passes)
        assert (result.note, result.samples) == ("worst: sample 1", 3)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("actual", "cause"),
    [
        ({"y": [[np.nan] * 3]}, "NaN"),
        ({"y": [[1, np.inf, 3]]}, "infinity"),
        ({"other": [[1.0, 2, 3]]}, "did not return"),
        ({"y": [1.0, 2, 3]}, "instead of"),
        ({"y": [[1, 2, 3]]}, "instead of"),
    ],
)
def test_unsound_outputs_fail_whatever_the_limit(metric, actual, cause):
    [result] = judge(actual, {"y": [[1.0, 2, 3]]}, {metric: CheckSettings(limit=1e30)})
    assert not result.passed
    assert cause in result.note


def test_an_empty_set_fails():
    gate = Gate.of(GateSettings(), Signature((), (TensorSpec("y", "float32", (1,)),)), Layout())
    [result] = gate.judge(gate.measure([], lambda feed: feed), "acceptance")
    assert not result.passed


def test_nan_in_the_reference_is_bad_data():
    [result] = judge({"y": [[np.nan]]}, {"y": [[np.nan]]})
    assert (result.passed, "bad reference data" in result.note) == (False, True)


def test_infinity_must_be_reproduced_exactly():
    expected = {"y": [[1.0, -np.inf]]}
    assert judge(expected, expected)[0].passed
    assert not judge({"y": [[1.0, -6e4]]}, expected)[0].passed


def test_integer_and_boolean_outputs_are_compared():
    expected = {"y": [[1.0]], "ids": [[2**60]], "flags": [[True]]}
    actual = {"y": [[1.0]], "ids": [[2**60 + 1]], "flags": [[False]]}
    results = judge(actual, expected, {"cosine": CheckSettings(limit=0.1)})
    assert {r.output: r.passed for r in results} == {"y": True, "ids": False, "flags": False}


def test_limits_are_per_output_and_no_output_goes_unchecked():
    checks = {"boxes": CheckSettings("lInf", 2.0, "a")}
    results = judge({"a": [[2.0]], "b": [[2.0]]}, {"a": [[1.0]], "b": [[1.0]]}, checks)
    assert [(r.check, r.passed) for r in results] == [("boxes", True), ("relative", False)]


def test_equal_zero_tensors_agree_under_cosine():
    zeros, checks = {"y": [[0.0, 0.0]]}, {"cosine": CheckSettings(limit=1e-6)}
    assert judge(zeros, zeros, checks)[0].passed
    assert not judge(zeros, {"y": [[0.0, 1.0]]}, checks)[0].passed


def test_padding_does_not_count():
    feed, layout = {"mask": np.array([[1, 0]])}, Layout("mask", ("mask",), ("y",))
    expected = {"y": [[[1.0], [2.0]]]}
    assert judge({"y": [[[1.0], [np.nan]]]}, expected, feed=feed, layout=layout)[0].passed
    assert not judge({"y": [[[1.5], [2.0]]]}, expected, feed=feed, layout=layout)[0].passed


def test_a_check_on_an_unknown_output_is_an_error():
    with pytest.raises(ConfigError, match=r"(?s)gate.checks.l1.output = 'logit'.*logits"):
        judge({}, {"logits": [[1.0]]}, {"l1": CheckSettings(limit=1, output="logit")})

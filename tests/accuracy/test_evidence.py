"""Neither copies, nor few samples, nor many tries make an engine look better than it is."""

import numpy as np
import pytest

from planforge.accuracy import intervals, row_leaks
from planforge.accuracy.settings import CheckSettings
from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from support import graphs
from support.judging import failed, judge


def losing(lost, count, check):
    y = np.tile(np.float32([1, 0.9]), (count, 1))
    actual = np.where(np.arange(count)[:, None] < lost, y[:, ::-1], y)
    return judge({"y": actual}, {"y": y}, {"top_k": check}, labels=[0] * count)[0]


@pytest.mark.parametrize(("lost", "count"), [(1, 3), (3, 20), (1, 70), (2, 100), (9, 400)])
def test_few_samples_excuse_no_loss(lost, count):
    assert not losing(lost, count, CheckSettings()).passed


def test_only_the_default_limit_allows_for_chance():
    assert losing(3, 200, CheckSettings()).verdict == "not refuted"
    assert not losing(3, 200, CheckSettings(limit=0.99)).passed
    assert not losing(45, 3000, CheckSettings()).passed


def test_copies_count_once_and_are_still_compared():
    feed, y = {"x": np.arange(600)[:, None] % 3}, np.tile(graphs.normal(3, 5), (200, 1))
    results = judge({"logits": y}, {"logits": y}, feed=feed, strict=True)
    assert (results[0].samples, failed(results)) == (3, {"classification"})
    actual = y.copy()
    actual[-1] = 0
    assert failed(judge({"logits": actual}, {"logits": y}, feed=feed, precision="fp16"))


@pytest.mark.parametrize("metric", ["classification", "top_k", "f1"])
@pytest.mark.parametrize("labelled", [True, False])
def test_the_pixels_of_a_few_samples_prove_nothing(metric, labelled):
    y = graphs.normal(5, 3, 40, 40)
    labels = y.argmax(1) if labelled else None
    result = judge({"y": y}, {"y": y}, {metric: CheckSettings(axis=1)}, labels=labels)[0]
    assert (result.samples, result.verdict) == (5, "not refuted")


def test_an_accuracy_of_zero_is_not_proven():
    y = {"logits": np.tile(np.float32([1, 0]), (500, 1))}
    result = judge(y, y, labels=[1] * 500)[0]
    assert (result.value, result.verdict) == (0, "not refuted")
    assert "FP32 itself scores 0" in result.note


def test_samples_without_a_label_are_no_hits():
    y = {"logits": np.tile(np.float32([1, 0]), (4, 1))}
    result = judge(y, y, labels=[0, 1, None, None])[0]
    assert (result.metric, result.value, result.samples) == ("accuracy", 0.5, 2)


def test_twelve_finalists_prove_a_false_claim_no_more_often_than_one():
    rng, sizes = np.random.default_rng(0), np.ones(400)
    risks = [intervals.risk_of(place, 12) for place in range(12)]
    proven = [
        any(intervals.of_share(rng.binomial(400, 0.939) / 400, sizes, r)[0] >= 0.94 for r in risks)
        for _ in range(400)
    ]
    assert sum(risks) == pytest.approx(intervals.RISK)
    assert np.mean(proven) <= intervals.RISK


def test_a_leak_between_any_two_rows_shows_through_coarse_rounding():
    batch = Sample({"x": graphs.normal(6, 32)}, (Row(""),) * 6)

    def leaks(share, source, sink):
        def run(feed):
            y = np.round(feed["x"] * 2) / 2
            y[sink] += share * y[source]
            return {"y": y}

        return failed(row_leaks.judge(batch, Layout(), run, "max"))

    assert not leaks(0, 0, 1)
    assert all(leaks(0.01, a, b) for a in range(6) for b in range(6) if a != b)

import numpy as np
import pytest

from planforge.accuracy import intervals
from planforge.accuracy.settings import CheckSettings, DetectionSettings
from planforge.data.batches.layout import Layout
from planforge.errors import ConfigError, PlanforgeError
from support import graphs
from support.judging import judge


def classifier(count):
    """Logits that are right about nine times in ten."""
    labels = np.arange(count) % 10
    return graphs.normal(count, 10) + 3 * np.eye(10, dtype=np.float32)[labels], labels


def failures(results):
    return {result.metric for result in results if not result.passed}


def by_metric(results):
    return {result.metric: result for result in results}


@pytest.mark.parametrize("labelled", [True, False])
def test_the_default_classification_gate(labelled):
    logits, labels = classifier(500)

    def failed(actual, precision):
        given = labels if labelled else None
        return failures(
            judge({"logits": actual}, {"logits": logits}, labels=given, precision=precision)
        )

    assert not failed(logits.astype(np.float16).astype(np.float32), "fp16")
    assert not failed(logits + graphs.normal(500, 10, seed=1, scale=0.08), "int8")
    assert "agreement" in failed(logits + graphs.normal(500, 10, seed=1), "int8")
    assert "median_relative" in failed(2 * logits, "int8")
    assert "relative" in failed(1.05 * logits, "fp32")
    rarely_swapped = logits.copy()
    surest = np.argsort(-logits.max(1))[:3]
    rarely_swapped[surest] = np.roll(logits[surest], 1, axis=1)
    assert failed(rarely_swapped, "int8") == {"confident_agreement"}


@pytest.mark.parametrize(("count", "verdict"), [(100, "not refuted"), (3000, "proven")])
def test_proof_takes_samples_and_strict_demands_it(count, verdict):
    logits, labels = classifier(count)
    outputs = {"logits": logits}
    result = by_metric(judge(outputs, outputs, labels=labels))["accuracy"]
    assert (result.verdict, result.samples, result.passed) == (verdict, count, True)
    assert result.interval[0] < result.value == result.reference < result.interval[1]
    assert (not failures(judge(outputs, outputs, labels=labels, strict=True))) == (count == 3000)


def test_the_paired_bounds_cover_the_true_change():
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        theirs = rng.random(400) < 0.9
        ours = theirs & (rng.random(400) > 0.02)
        low, high = intervals.of_accuracy(ours, theirs, np.arange(400)) - theirs.mean()
        covered.append([low <= -0.018, high >= -0.018])
    assert (np.mean(covered, axis=0) > 0.93).all()


def test_top_k_and_f1_against_fp32_or_a_floor():
    expected = {"y": np.array([[3.0, 2, 1], [1, 3, 2], [1, 2, 3], [3, 2, 1]] * 50)}
    actual = {"y": np.array([[3.0, 2, 1], [3, 2, 1], [1, 2, 3], [3, 2, 1]] * 50)}
    labels = [0, 1, 2, 0] * 50
    checks = {"top_k": CheckSettings(k=2), "f1": CheckSettings()}
    results = by_metric(judge(actual, expected, checks, labels=labels))
    assert (results["top_k"].value, results["top_k"].passed) == (1, True)
    assert (results["f1"].value, results["f1"].reference) == (pytest.approx(0.6), 1)
    assert not results["f1"].passed
    for floor, passes in ((0.59, True), (0.61, False)):
        result, *_ = judge(actual, expected, {"f1": CheckSettings(floor=floor)}, labels=labels)
        assert result.passed == passes


def test_a_label_outside_the_classes_names_the_sample():
    outputs = {"logits": [[1.0, 2.0]] * 2}
    with pytest.raises(PlanforgeError, match="sample 1 has the label '2'"):
        judge(outputs, outputs, labels=[1, 2])


def test_embeddings_are_pooled_over_real_tokens():
    feed, layout = {"mask": np.array([[1, 1, 0]] * 2)}, Layout("mask", ("mask",), ("y",))
    expected = {"y": [[[2.0, 0], [0, 2], [9, 0]]] * 2}
    actual = {"y": [[[0.0, 2], [2, 0], [0, 9]]] * 2}
    for pooling, cosine in (("mean", 1), ("first", 0), ("last", 0)):
        checks = {"embedding": CheckSettings(pooling=pooling)}
        result = by_metric(judge(actual, expected, checks, feed, layout))["embedding"]
        assert (result.value, result.passed) == (pytest.approx(cosine), bool(cosine))


def test_a_single_logit_is_judged_by_rank_within_its_group():
    expected, groups = {"y": [[1.0], [2], [3], [1], [2]]}, list("aaabb")
    rank = {"rank": CheckSettings()}
    assert judge({"y": [[5.0], [6], [7], [0], [1]]}, expected, rank, groups=groups)[0].passed
    swapped, *_ = judge({"y": [[2.0], [1], [3], [1], [2]]}, expected, rank, groups=groups)
    assert (swapped.value, swapped.passed) == (pytest.approx(5 / 6), False)
    with pytest.raises(ConfigError, match="has no group"):
        judge(expected, expected, rank)
    with pytest.raises(ConfigError, match="top 1 cannot be wrong"):
        judge(expected, expected, {"classification": CheckSettings()})


CAT, DOG = [0, 0, 10, 10, 0.9, 0], [20, 20, 30, 30, 0.8, 1]


@pytest.mark.parametrize(
    ("found", "passes"),
    [
        ([DOG, [0, 0, 10, 10.5, 0.85, 0], [5, 5, 6, 6, 0.1, 0]], True),
        ([CAT, [20, 20, 30, 30, 0.45, 1]], True),
        ([CAT], False),
        ([CAT, DOG, CAT], False),
        ([CAT, [20, 20, 30, 30, 0.8, 0]], False),
        ([CAT, [25, 20, 35, 30, 0.8, 1]], False),
        ([], False),
    ],
)
def test_detections_match_by_class_and_overlap(found, passes):
    def outputs(rows):
        rows = np.array(rows, float).reshape(1, -1, 6)
        return {"boxes": rows[..., :4], "scores": rows[..., 4], "ids": rows[..., 5].astype(int)}

    detection = DetectionSettings("boxes", "scores", "ids", box_format="xyxy", activation="none")
    checks = {"detection": CheckSettings(detection=detection)}
    assert (not failures(judge(outputs(found), outputs([CAT, DOG]), checks))) == passes
    assert failures(judge(outputs([]), outputs([]), checks)) == {"detection"}


def test_a_slice_catches_scores_that_cosine_misses():
    actual, expected = {"y": [[640.0, 320, 0, 0]]}, {"y": [[640.0, 320, 0.9, 0.2]]}
    checks = {
        "cosine": CheckSettings(limit=1e-4),
        "scores": CheckSettings("lInf", 0.01, slice="2:"),
    }
    assert failures(judge(actual, expected, checks)) == {"lInf"}
    with pytest.raises(ConfigError, match="selects nothing"):
        judge(actual, expected, {"lInf": CheckSettings(limit=1, slice="9:")})


def correlation(outputs, labels):
    return np.corrcoef(outputs["y"][:, 0], labels)[0, 1]


def test_a_users_metric_sees_the_whole_set():
    labels = graphs.normal(200)
    expected = {"y": labels[:, None] + graphs.normal(200, 1, scale=0.2)}
    checks = {"pearson": CheckSettings(function=f"{__name__}:correlation")}
    same, *_ = judge(expected, expected, checks, labels=labels)
    assert (same.value, same.passed) == (pytest.approx(correlation(expected, labels)), True)
    noisy = {"y": expected["y"] + graphs.normal(200, 1, seed=1, scale=0.5)}
    assert "custom" in failures(judge(noisy, expected, checks, labels=labels))


@pytest.mark.parametrize(
    ("shape", "label", "cause"),
    [
        ((3, 4), 1, r"1 label\(s\), .* picks 3 class.*data.ignore_labels"),
        ((4,), [0, 1, 0, 0], r"4 label\(s\), .* picks 1 class"),
        ((4,), 7, "classes 0 to 3"),
    ],
)
def test_labels_that_do_not_fit_the_output_are_told_why(shape, label, cause):
    logits = {"y": np.random.default_rng(0).random((2, *shape))}
    with pytest.raises(PlanforgeError, match=cause):
        judge(logits, logits, {"classification": CheckSettings(axis=-1)}, labels=[label] * 2)

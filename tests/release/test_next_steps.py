from dataclasses import replace

from planforge.release.next_steps import unproven_gates
from planforge.runtime.manifest import GateResult

UNPROVEN = GateResult(
    check="classification",
    metric="accuracy",
    output="logits",
    on="acceptance",
    value=0.88,
    limit=0.8735,
    passed=True,
    samples=561,
    note="",
    verdict="not refuted",
    interval=(0.86, 0.89),
    reference=0.8824,
)


def test_a_score_that_passed_under_its_limit_is_named_before_any_other():
    (step,) = unproven_gates([UNPROVEN, replace(UNPROVEN, value=0.8717)])
    assert "is 0.8717, under the default limit of 0.8735" in step


def test_a_score_within_its_limit_only_asks_for_samples():
    (step,) = unproven_gates([UNPROVEN, UNPROVEN])
    assert step.startswith("561 samples are too few")
    assert not list(unproven_gates([replace(UNPROVEN, verdict="proven")]))

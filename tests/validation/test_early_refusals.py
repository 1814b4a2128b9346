"""Gates that cannot work, sets that are too small, and the advice that comes with them."""

import numpy as np
import pytest

from planforge.errors import PlanforgeError
from planforge.precision.sensitivity.ladder import Group, Ladder
from planforge.tuning import advice
from support import graphs
from support.projects import Project

PREPARE = ["compose", "export", "prepare"]


def broken(outputs, labels):
    return outputs["missing"]


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        ({"metric": "l1", "limit": 1, "output": "z"}, "no such output"),
        ({"metric": "l1", "limit": 1, "slice": "99:"}, "selects nothing"),
        ({"metric": "rank"}, "has no group"),
        ({"function": f"{__name__}:broken"}, "KeyError"),
        ({"metric": "top_k", "floor": 0.95}, r"(?s)against itself.*FP32 itself scores only"),
    ],
)
def test_a_gate_that_cannot_work_stops_prepare(tmp_path, check, cause):
    project = Project(tmp_path, data={"x": graphs.normal(60, 16), "labels": np.arange(60) % 2})
    project.set({"gate.checks": {"own": check}})
    with pytest.raises(PlanforgeError, match=cause) as failure:
        project.build(PREPARE)
    assert "loosen" not in str(failure.value)


def test_it_does_not_stop_another_target(tmp_path, capsys):
    project = Project(tmp_path)
    bad = {"export": "main", "set": {"gate.checks": {"rank": {}}}}
    project.params(targets={"main": {"export": "main"}, "bad": bad})
    assert project.build().release.exists()
    assert "the gate of target bad cannot work" in capsys.readouterr().out


def test_a_low_precision_needs_distinct_samples(tmp_path, capsys):
    data = {"x": np.repeat(graphs.normal(12, 16), 10, 0)}
    project = Project(tmp_path, data=data, overrides=["precision=int8"])
    project.set({"gate.checks.relative.limit": 0.5, "gate.min_samples": None})
    project.build()
    assert "say little about int8" in capsys.readouterr().out
    project.set({"gate.min_samples": 30})
    with pytest.raises(PlanforgeError, match=r"gate.min_samples\), and there are \d\b"):
        project.build(["compose", "validate"])


@pytest.mark.parametrize(
    "body",
    [
        "(float[N,4] y) { m = ReduceMean<axes=[0]>(x)  y = Add(x, m) }",
        "(float[N,4] y) { n = Shape<end=1>(x)  f = Cast<to=1>(n)  y = Div(x, f) }",
        """(float[N,4] y, int64[N,4] z) {
            y = Relu(x)  m = ReduceMean<axes=[0]>(x)  over = Greater(x, m)  z = Cast<to=7>(over)
        }""",
    ],
    ids=["by their values", "by their number", "only in integers"],
)
def test_a_model_whose_rows_interact_ships_without_a_claim_that_they_do_not(tmp_path, body):
    text = f"g (float[N,4] x) => {body}"
    project = Project(tmp_path, graphs.model(text), {"x": graphs.normal(60, 4)}).build()
    assert "row_leak" not in {gate["check"] for gate in project.manifest["gates"]}


def test_pins_are_advised_only_if_they_leave_some_work():
    def fix(*groups):
        return advice.fix_for({"precision": "int8"}, {"int8": Ladder(groups=groups)})

    first, idle = Group(("a",), 0.1, 0.5), Group(("c",), 0.001, 0)
    assert '- "a"' in fix(first, Group(("b",), 0.001, 0.5))
    assert "pin:" not in fix(first, Group(("b",), 0.09, 0.5), idle)
    assert "loosen" not in advice.fix_for({"precision": "fp32"}, {})

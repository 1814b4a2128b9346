import shutil
from dataclasses import replace

import pytest

from planforge.release.diff import changes
from planforge.runtime.verify import verify
from support import faulty, graphs
from support.projects import Project, command

NAME = "<b>y|[x](z)"


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """`fast` takes 10 ms in FP32. `slow` takes 12 in FP16, with a looser gate."""
    folder = tmp_path_factory.mktemp("diff")
    rules = [{"when": {"precision": "fp16"}, "latency": 1.2}]
    python = faulty.interpreter(folder / "worker", rules)
    model = graphs.rename(graphs.mlp(), {"y": NAME})
    project = Project(
        folder / "project", model, overrides=[f"backend.python={python}", "tune.budget.trials=1"]
    )
    project.set({"gate.checks.relative.limit": 1e-5})
    shutil.copytree(project.build().release, folder / "fast")
    project.set({"gate.checks.relative.limit": 0.01, "precision.name": "fp16"})
    shutil.copytree(project.build().release, folder / "slow")
    return folder


def diff(folder, *arguments):
    return command(folder, "planforge", "diff", *arguments, check=False)


def test_a_regression_exits_non_zero_and_names_stay_text(releases):
    assert diff(releases, "slow", "fast").returncode == 0
    done = diff(releases, "fast", "slow", "--markdown")
    assert done.returncode == 1
    assert done.stdout.startswith("**2 regression(s).**")
    assert "| 10 ms | 12 ms | 20.0% slower; the limit is 5.0% |" in done.stdout
    assert "| knob precision | fp32 | fp16 |" in done.stdout
    assert "past the earlier limit of 1e-05" in done.stdout
    assert {line.count("|") for line in done.stdout.splitlines()[2:]} == {5}
    assert "<b>" not in done.stdout


def test_retiming_uses_fresh_timings_from_each_sides_runtime(releases):
    upgraded = faulty.interpreter(releases / "upgraded", [{"latency": 1.1}])
    pythons = ("--python-a", releases / "worker/python", "--python-b", upgraded)
    done = diff(releases, "fast", "fast", "--retime", *pythons)
    assert (done.returncode, "11 ms, 1.100x" in done.stdout) == (1, True)
    assert (
        diff(releases, "fast", "fast", "--retime", "--max-slowdown", "0.2", *pythons).returncode
        == 0
    )


def test_a_bare_plan_needs_a_tensorrt_release_beside_it(releases):
    (releases / "bare.plan").touch()
    assert "the other side must be TensorRT's" in diff(releases, "bare.plan", "fast").stdout


def test_a_fall_in_a_tasks_score_or_a_dropped_gate_is_a_regression(releases):
    manifest = verify(releases / "fast")

    def scoring(*values):
        gate = replace(manifest.gates[0], check="top", metric="accuracy")
        return replace(manifest, gates=tuple(replace(gate, value=value) for value in values))

    def regressions(after):
        return [c.regression for c in changes(scoring(0.9), after, 0.01) if c.regression]

    assert regressions(scoring(0.895)) == []
    assert regressions(scoring(0.88)) == ["it fell by 0.02; the limit is 0.01"]
    assert regressions(scoring()) == ["it is no longer checked"]

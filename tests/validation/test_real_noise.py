"""A model with random ops is gated with equal noise, and ships with its own."""

import numpy as np
import pytest

import planforge
from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from planforge.graph.reference import Reference
from planforge.runtime.self_test import self_test
from planforge.validation import real_noise
from support import graphs
from support.projects import Project
from support.variants import exported

W = graphs.normal(16, 16)
MODEL = graphs.model(
    """g (float[N,16] x) => (float[N,16] y, float[N,16] mean) {
        mean = MatMul(x, w)
        e = RandomNormalLike(mean)
        y = Add(mean, e)
    }""",
    w=W,
)
X = graphs.normal(8, 16)


def test_the_release_draws_anew_and_says_what_was_compared(tmp_path):
    project = Project(tmp_path, MODEL).build()
    with planforge.load(project.release) as engine:
        draws = np.array([engine.run({"x": X})["y"] for _ in range(20)]) - X @ W
    assert draws.std(axis=0).mean() == pytest.approx(1, abs=0.15)
    record, gates = project.manifest["provenance"]["noise"], project.manifest["gates"]
    assert list(record["random_ops"].values()) == ["RandomNormalLike"]
    assert record["noisy_outputs"] == ["y"]
    assert {g["output"] for g in gates if g["check"] == "real_noise"} == {"y", "mean"}
    assert self_test(project.release, None, 0) < 1e-5


@pytest.mark.parametrize(
    ("spread", "scale", "failing"),
    [(1, 1, []), (0, 1, ["y"]), (4, 1, ["y"]), (np.nan, 1, ["y"]), (1, 1.01, ["mean"])],
)
def test_a_shipped_engine_that_draws_wrongly_is_refused(tmp_path, spread, scale, failing):
    export, random = exported(tmp_path, MODEL), np.random.default_rng(0)
    twin = Reference(export.runnable)
    batch = Sample({"x": X}, (Row("a batch"),) * 8, ("x",), twin.run({"x": X}, ""))

    def shipped(feed):
        mean = feed["x"] @ W * scale
        return {"y": mean + spread * random.normal(size=mean.shape), "mean": mean}

    results = real_noise.judge(export, [batch], Layout(), shipped, lambda f: twin.run(f, ""))
    assert [result.output for result in results if not result.passed] == failing


def test_one_unlucky_draw_does_not_refuse_a_right_engine(tmp_path):
    export, random = exported(tmp_path, MODEL), np.random.default_rng(0)
    twin, spreads = Reference(export.runnable), iter([20])
    batch = Sample({"x": X}, (Row("a batch"),) * 8, ("x",), twin.run({"x": X}, ""))

    def shipped(feed):
        mean = feed["x"] @ W
        return {"y": mean + next(spreads, 1) * random.normal(size=mean.shape), "mean": mean}

    results = real_noise.judge(export, [batch], Layout(), shipped, lambda f: twin.run(f, ""))
    assert [(r.passed, r.samples) for r in results] == [(True, real_noise.MORE_CALLS)] * 2

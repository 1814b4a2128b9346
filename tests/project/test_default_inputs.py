"""An input with a default value is the engine's if the samples set it, and frozen if not."""

import numpy as np
import pytest

import planforge
from planforge.errors import PlanforgeError
from support import graphs
from support.projects import Project

X, W = graphs.normal(48, 16), graphs.normal(16, 16)
MODEL = graphs.model(
    """g (float[N,16] x, float[16,16] w, float heat) => (float[N,16] y) {
        h = MatMul(x, w)
        y = Div(h, heat)
    }""",
    w=W,
    heat=2.0,
)


@pytest.mark.parametrize("given", [{}, {"heat": np.array(4, np.float32)}])
def test_the_engine_takes_what_the_samples_set(tmp_path, given):
    project = Project(tmp_path, MODEL, {"x": X, **given}).build()
    actual = planforge.load(project.release).run({"x": X[:2], **given})["y"]
    np.testing.assert_allclose(actual, X[:2] @ W / given.get("heat", 2), atol=1e-5)


def test_samples_that_set_a_frozen_input_are_refused(tmp_path):
    project = Project(tmp_path, MODEL, {"x": X})
    np.savez(tmp_path / "data.npz", x=X, heat=np.float32(4))
    with pytest.raises(PlanforgeError, match=r"(?s)sets input 'heat'.*model.overridden_inputs"):
        project.build()

"""Faults that others have shipped, taken through the stages."""

import numpy as np
import pytest

from planforge.errors import PlanforgeError
from planforge.runtime import recorded_sample
from support import faulty, graphs
from support.projects import Project

LOG = "g (float[N,4] x) => (float[N,4] y) { y = Log(x) }"


def test_a_reference_that_gives_nan_is_bad_data(tmp_path):
    project = Project(tmp_path, graphs.model(LOG), {"x": graphs.normal(60, 4)})
    with pytest.raises(PlanforgeError, match=r"bad reference data.*NaN in output 'y'"):
        project.build()
    assert not project.release.exists()


def test_nan_on_random_input_alone_stops_nothing(tmp_path):
    data = {"x": np.abs(graphs.normal(60, 4)) + 2}
    project = Project(tmp_path, graphs.model(LOG), data, ["tune.budget.trials=1"]).build()
    feed, outputs = recorded_sample.read(project.release)
    assert np.isfinite(outputs["y"]).all()
    np.testing.assert_allclose(outputs["y"], np.log(feed["x"]), atol=1e-6)


@pytest.mark.parametrize(
    ("fault", "cause"), [("nan", "NaN"), ("row_leak", "row_leak.*on main.max")]
)
def test_an_fp32_engine_that_goes_wrong_after_tuning_is_not_released(tmp_path, fault, cause):
    """It is tuned for a batch of one, so only a corner can show one row leaking into another."""
    project = faulty.tuned(tmp_path, [], overrides=["tune.budget.trials=1"])
    project.set({"gate.checks.relative.limit": 0.5})  # no limit on the error excuses a leak
    project.edit("conf/profile/own.yaml", "opt: 8", "opt: 1")
    project.build(["compose", "export", "prepare", "calibrate", "tune"])
    faulty.interpreter(tmp_path / "worker", [{"output": fault}])
    with pytest.raises(PlanforgeError, match=f"no finalist passed.*`default`.*{cause}"):
        project.build(["validate", "serialize"])
    assert not project.release.exists()

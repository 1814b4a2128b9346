"""What users stored with the first release of planforge. Add to `stored`; never edit it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import planforge
from planforge.runtime.self_test import self_test
from planforge.tuning.trials.results import read_trials
from support import graphs
from support.projects import Project, command

STORED = Path(__file__).with_name("stored") / "v1"
FEED = {"x": graphs.normal(5, 4, 16)}

pytestmark = pytest.mark.filterwarnings("ignore:this release was validated on")


def assert_computes_the_model(release):
    with planforge.load(release) as engine:
        actual = engine.run(FEED)["y"]
    expected = graphs.run(STORED / "project/model.onnx", FEED)["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-2)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "v1")
    return Project.at(folder / "project").build()


def test_a_signed_release_verifies_and_runs():
    assert self_test(STORED / "release", STORED / "release.pub", 0) < 1e-3
    assert_computes_the_model(STORED / "release")


def test_a_release_whose_gelu_is_approximated_at_load_computes_what_was_validated():
    assert self_test(STORED / "approximated_at_load", None, 0) < 1e-5


def test_a_project_builds_and_its_new_release_compares_with_the_old(project):
    assert_computes_the_model(project.release)
    arguments = ("diff", STORED / "release", project.release, "--max-slowdown", "1000")
    assert "No regression" in command(project.folder, "planforge", *arguments).stdout


def test_a_trial_log_opens_whole_and_starts_a_search(project, tmp_path):
    log = STORED / "release/trials.jsonl"
    assert len(read_trials(log)) == len(log.read_text().splitlines())
    copy = project.copy(tmp_path / "project")
    copy.set({"tune.warm_start": str(log)})
    assert_computes_the_model(copy.build(["compose", "tune", "validate", "serialize"]).release)


@pytest.mark.parametrize(
    ("search", "source"), [("replay", "winner.yaml"), ("replay", "release"), ("refit", "release")]
)
def test_a_winner_is_rebuilt(project, tmp_path, search, source):
    copy = project.copy(tmp_path / "project")
    copy.set({"tune.search": search, "tune.from": str(STORED / source)})
    manifest = copy.build(["compose", "tune", "validate", "serialize"]).manifest
    record = manifest["provenance"]["rebuild"]
    assert (record["passed"], record["failed"]) == (search, {})
    assert manifest["changes"] == {"precision": "fp16", "one_token": "on", "fused_gelu": "on"}
    assert list(manifest["kept_high"]) == ["summed_node"]

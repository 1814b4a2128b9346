"""The benchmark's long search, which the default search is held to."""

import pytest
from benchmarks.speed import own_rivals

from planforge.project.workspace import Workspace
from support.projects import Project


@pytest.mark.extended
def test_a_long_search_is_a_target_of_its_own_and_leaves_the_release_alone(tmp_path):
    project = Project(tmp_path / "project", with_dvc=True)
    project.repro()
    workspace, before = Workspace(project.folder), project.manifest
    assert own_rivals.build(workspace, "vit-b32", None) == {}
    (target,) = own_rivals.build(workspace, "vit-b32", 600).values()
    trials = int(own_rivals.describe(workspace, target).split()[0])
    assert trials > len(project.trials) and project.manifest == before

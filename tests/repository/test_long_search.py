"""The benchmark's long search, which the default search is held to."""

import argparse

import pytest
from benchmarks.long_search import measuring, results
from benchmarks.waiting import manual

from planforge.runtime.verify import verify
from support.projects import Project


@pytest.mark.extended
def test_a_long_search_is_timed_beside_the_release_that_came_before_it(tmp_path):
    project = Project(tmp_path / "project", with_dvc=True)
    project.repro()
    before, trials = verify(project.release), len(project.trials)
    options = argparse.Namespace(backend="ort_cpu", seconds=600.0, builds_at_once=1)
    wait = {"workload": "tiny", "backend": {"name": "ort_cpu"}}
    found = measuring.measure(tmp_path, wait, options)
    assert found.trials == len(project.trials) > trials
    assert verify(tmp_path / "default-release") == before
    assert found.gain.value == pytest.approx(found.default_ms / found.long_ms)
    results.keep([found], tmp_path / "results.json")
    assert results.read(tmp_path / "results.json") == [found]


def test_the_manual_has_the_stored_figures():
    page = manual.PAGE.read_text()
    assert results.page_with(page, results.read(results.FILE)) == page

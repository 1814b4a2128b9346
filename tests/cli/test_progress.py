"""What a long step writes to a log."""

import threading
import time

import pytest

from planforge import progress
from planforge.data.batches.corners import corners
from planforge.data.batches.layout import Layout
from planforge.shapes.settings import DimRange, ProfileSettings, resolve_profiles
from support import graphs, sized_models
from support.projects import Project
from support.variants import exported


@pytest.fixture
def estimates(monkeypatch):
    found, real = {}, progress.step

    def step(title, total=None, seconds=None):
        found[title] = seconds
        return real(title, total, seconds)

    monkeypatch.setattr(progress, "step", step)
    return found


def test_a_step_estimates_from_its_parts_or_from_what_was_expected():
    start = time.monotonic() - 10
    counted = progress.Step("calibrating", total=8, done=2, start=start)
    assert str(counted) == "calibrating: 2 of 8, 10 s so far, about 30 s left"
    assert str(progress.Step("trial 2", None, 25, start=start)).endswith("about 15 s left")
    assert str(progress.Step("trial 2", None, 5, start=start)).endswith("longer than expected")


def test_a_long_step_shows_its_innermost_part_and_a_short_one_nothing(monkeypatch):
    lines, shown = [], threading.Event()
    monkeypatch.setattr(progress, "print", lambda t, **_: (lines.append(t), shown.set()), False)
    assert (list(progress.track("ab", "short", 2)), lines) == (["a", "b"], [])
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.2)
    with progress.step("outer"), progress.step("inner", total=3):
        assert shown.wait(30)
    assert lines[0].strip().startswith("inner: 0 of 3")


def test_the_export_of_a_larger_model_is_expected_to_take_longer(tmp_path, estimates):
    seconds = []
    for width in (32, 512):
        (folder := tmp_path / str(width)).mkdir()
        exported(folder, graphs.mlp(width=width))
        seconds.append(estimates["checking and simplifying the graph"])
    assert 0 < seconds[0] < seconds[1]


def test_the_first_trial_is_estimated_before_any_has_run(tmp_path, estimates):
    Project(tmp_path).build()
    assert next(s for title, s in estimates.items() if title.startswith("trial 1,")) > 0


def test_a_corner_is_estimated_from_the_runs_before_it(tmp_path, estimates):
    feeds = sized_models.texts(1, (5, 9))
    signature, samples, reference = sized_models.opened(tmp_path, sized_models.encoder(), feeds)
    written = {"main": ProfileSettings(dims={"n": 1, "s": DimRange(2, 8, 64)})}
    found = corners(samples, resolve_profiles(written, signature), Layout(), reference)
    assert [next(found)[0] for _ in range(2)] == ["main.min", "main.opt"]
    expected = 8 * reference.seconds_for(8)
    next(found)
    assert estimates["computing FP32's outputs at profile main.max"] == pytest.approx(expected)

"""What a long step writes to a log."""

import threading
import time

from planforge import progress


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

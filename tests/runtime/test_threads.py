"""Threads and forks, on the CPU. tests/backends/test_streams.py has the GPU's."""

import json
import multiprocessing
import re
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import planforge
from planforge.backends.cuda.capture_lock import CaptureLock
from planforge.runtime import recorded_sample
from support.projects import command

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/compatibility/stored"
LINEAR, PACKED = STORED / "v1/linear", STORED / "v2/packed"


def edited(tmp_path, change):
    release = shutil.copytree(LINEAR, tmp_path / "release")
    (release / "signature.json").unlink()
    manifest = json.loads((release / "manifest.json").read_text())
    change(manifest)
    (release / "manifest.json").write_text(json.dumps(manifest))
    return release


def until(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.001)


def held_at(gate):
    """A feed whose call stops, inside the engine, until the gate opens."""
    [(name, array)] = recorded_sample.read(LINEAR)[0].items()

    class Held:
        def __array__(self, dtype=None, copy=None):
            gate.wait(30)
            return array

    return {name: Held()}


@pytest.mark.parametrize("release", [LINEAR, PACKED], ids=["plain", "packed"])
def test_sixteen_threads_get_their_own_results(release):
    sample = recorded_sample.read(release)[0]
    feeds = [
        {name: a if "mask" in name else np.full_like(a, number) for name, a in sample.items()}
        for number in range(16)
    ]
    with planforge.load(release) as engine:
        expected = [engine.run(feed) for feed in feeds]
    assert len({b"".join(a.tobytes() for a in one.values()) for one in expected}) == 16

    def caller(feed):
        arrays = engine.host_arrays({name: array.shape for name, array in feed.items()})
        for name, array in feed.items():
            arrays[name][...] = array
        return [engine.run(arrays) for _ in range(10)]

    with planforge.load(release, streams=3) as engine, ThreadPoolExecutor(16) as pool:
        np.testing.assert_equal(list(pool.map(caller, feeds)), [[one] * 10 for one in expected])


@pytest.mark.parametrize(
    ("arguments", "count"), [({}, 3), ({"streams": 2}, 2), ({"streams": 1}, 1), ({"stream": 7}, 1)]
)
@pytest.mark.filterwarnings("ignore:this release runs on the CPU")
def test_as_many_calls_overlap_as_were_asked_for_or_tuned(tmp_path, arguments, count):
    serving = {"batch": 1, "streams": 3, "samples_per_second": 1.0, "p99_ms": 1.0}
    release, gate = edited(tmp_path, lambda m: m.update(serving=serving)), threading.Event()
    with planforge.load(release, **arguments) as engine, ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(engine.run, held_at(gate)) for _ in range(5)]
        until(lambda: len(engine._pool._waiting) == 5 - count and not engine._pool._idle)
        gate.set()
        assert all(call.result() for call in calls)


@pytest.mark.parametrize("change", ["close", "refit"])
def test_closing_and_refitting_come_between_earlier_and_later_calls(change):
    engine, gate, events = planforge.load(LINEAR, streams=2), threading.Event(), []
    feed, waiting = recorded_sample.read(LINEAR)[0], engine._pool._waiting
    with ThreadPoolExecutor(3) as pool:
        earlier = pool.submit(engine.run, held_at(gate))
        until(lambda: len(engine._pool._idle) == 1)
        if change == "close":
            pool.submit(engine.close)
        else:
            pool.submit(engine._refit, lambda: events.append("refit"))
        until(lambda: len(waiting) == 1)
        later = pool.submit(lambda: events.append(bool(engine.run(feed))))
        until(lambda: len(waiting) == 2)  # though a session is idle
        assert events == []
        gate.set()
    assert earlier.result()
    if change == "close":
        assert "is closed" in str(later.exception())
    else:
        assert events == ["refit", True]


def test_a_capture_has_the_gpu_to_itself():
    lock, state = CaptureLock(), SimpleNamespace(inside=set(), seen=[])

    def caller(number):
        for turn in range(50):
            with lock, lock:
                state.inside.add(number)
                time.sleep(0)
                state.inside.remove(number)
                if turn % 8 == number:
                    with lock.alone():
                        state.inside.add(number)
                        time.sleep(0.0002)
                        state.seen.append(len(state.inside))
                        state.inside.remove(number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(caller, range(8)))
    assert state.seen == [1] * 50


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e, name: e.host_arrays([(1, 2)]), r"Call host_arrays\({'"),
        (lambda e, name: e.host_arrays({"other": (1, 2)}), "no input 'other'"),
        (lambda e, name: e.host_arrays({name: 8}), "cannot have the shape 8"),
        (lambda e, name: e.host_arrays({name: (1.0, "2")}), "whole numbers"),
        (lambda e, name: e.host_arrays({name: (10**9, 10**9)}), r"within \[1, "),
        (lambda e, name: e.run(recorded_sample.read(LINEAR)[0], on_device=True), "on the CPU"),
        (lambda e, name: planforge.load(LINEAR, streams=0), "`streams` is 0"),
        (lambda e, name: planforge.load(LINEAR, streams="2"), "`streams` is '2'"),
        (lambda e, name: planforge.load(LINEAR, streams=2, stream=7), "Leave one of them out"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with planforge.load(LINEAR) as engine, pytest.raises(planforge.PlanforgeError, match=message):
        call(engine, engine.manifest["inputs"][0]["name"])


@pytest.mark.parametrize("argument", ["device", "stream"])
def test_a_gpu_asked_of_a_cpu_release_is_not_ignored_in_silence(argument):
    with pytest.warns(UserWarning, match="runs on the CPU"):
        planforge.load(LINEAR, **{argument: 1}).close()


@pytest.mark.parametrize("parallel", ["off", "on"])
def test_a_child_runs_and_closes_or_is_told_why_not(tmp_path, parallel):
    options = {"threads": "3", "parallel_nodes": parallel}
    release = edited(tmp_path, lambda m: m["backend"]["options"].update(options))
    engine, feed = planforge.load(release, streams=2), recorded_sample.read(LINEAR)[0]
    expected = engine.run(feed)

    def in_child():
        if parallel == "on":
            with pytest.raises(planforge.PlanforgeError, match="Load the release again here"):
                engine.run(feed)
        else:
            np.testing.assert_equal(engine.run(feed), expected)
        engine.close()
        np.testing.assert_equal(planforge.load(release).run(feed), expected)

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


@pytest.mark.extended
def test_memory_is_flat_over_many_calls():
    """In a process of its own, where nothing that earlier tests left behind can grow."""
    arguments = (LINEAR, "--seconds", "0.02", "--calls", "200000")
    printed = command(ROOT, sys.executable, "benchmarks/loader.py", *arguments).stdout
    growth = re.search(r"growth over 200,000 calls: host (\S+) MiB", printed)[1]
    assert float(growth) < 1.5  # a pointer for each call


@pytest.mark.extended
def test_the_benchmark_prints_every_figure():
    arguments = (PACKED, "--seconds", "0.02", "--calls", "50")
    printed = command(ROOT, sys.executable, "benchmarks/loader.py", *arguments).stdout
    for figure in ("device time:", "from pinned arrays:", "streams=2", "growth over 50 calls"):
        assert figure in printed

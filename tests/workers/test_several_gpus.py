"""Sharing GPUs, against a runtime that claims to have some."""

import itertools
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from planforge.errors import PlanforgeError
from planforge.variants.writer import VariantWriter
from planforge.workers import tiny_graph
from planforge.workers.client import Worker
from support import faulty
from support.faulty import tuned

TO_TUNE = ("compose", "export", "prepare", "calibrate", "tune")
KNOBS = {name: ["on", "off"] for name in ("spinning", "prepacking", "memory_arena", "replay")}
RULES = [
    {"build_seconds": 0.15},
    {"when": {"spinning": "off"}, "latency": 0.8},
    {"when": {"replay": "on"}, "latency": 0.9},
    {"when": {"prepacking": "off"}, "latency": 1.2},
]


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    tempfile.gettempdir()  # this process keeps its own
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def overlap(one, other):
    return one["start"] < other["end"] and other["start"] < one["end"]


@pytest.mark.extended
def test_three_gpus_make_the_same_search_as_one(tmp_path):
    project = tuned(tmp_path, [], KNOBS, ["tune.budget.trials=10"])
    faulty.interpreter(tmp_path / "worker", RULES, gpus=["A"] * 3)
    alone = project.build(TO_TUNE).trials
    spans = faulty.events(tmp_path / "worker", "span")
    assert len({span["pid"] for span in spans}) == 1  # it stayed warm
    project.set({"backend.device": [0, 1, 2], "tune.timing.seconds": 0.02})
    shared = project.build().trials
    assert [(t["route"], t["latency_ms"]) for t in shared] == [
        (t["route"], t["latency_ms"]) for t in alone
    ]
    spans = faulty.events(tmp_path / "worker", "span")[len(spans) :]
    assert {span["device"] for span in spans} == {0, 1, 2}
    together = [(a, b) for a, b in itertools.combinations(spans, 2) if overlap(a, b)]
    assert together
    assert all(a["device"] != b["device"] for a, b in together)
    assert project.manifest["latency_ms"]["tuned"] == pytest.approx(7.2)


@pytest.mark.parametrize(
    ("gpus", "devices", "message"),
    [
        (["A", "B"], [0, 1], "its device is B, not A"),
        ([], [0, 1], "uses none"),
        ([], [1, 1], "once"),
    ],
)
def test_devices_that_cannot_share_a_search(tmp_path, gpus, devices, message):
    project = tuned(tmp_path, [])
    faulty.interpreter(tmp_path / "worker", gpus=gpus)
    project.set({"backend.device": devices})
    with pytest.raises(PlanforgeError, match=message):
        project.build(["compose"])


def test_runs_take_turns_on_a_gpu_and_waiting_is_not_a_hang(tmp_path):
    python, waits = faulty.interpreter(tmp_path / "worker", gpus=["A", "A"]), threading.Event()
    with (
        ThreadPoolExecutor(1) as thread,
        Worker("ort_cpu", python) as first,
        Worker("ort_cpu", python) as second,
    ):
        second.on_first_wait = waits.set
        with first.alone_on(0):
            tiny_graph.build_and_run(second, 1)
            assert not waits.is_set()
            second.deadline_s = 1
            running = thread.submit(tiny_graph.build_and_run, second, 0)
            assert waits.wait(30)
            time.sleep(1.2)
            assert not running.done()
            first.stop()  # a worker that dies frees the GPU
        running.result(30)


def test_the_next_graph_is_written_during_a_build(tmp_path, monkeypatch):
    threads, write = [], VariantWriter.__call__

    def recorded(*arguments):
        threads.append(threading.current_thread())
        return write(*arguments)

    monkeypatch.setattr(VariantWriter, "__call__", recorded)
    project = tuned(tmp_path, [], {"spinning": "on"}, ["precision=fp16", "tune.search=full"])
    faulty.interpreter(tmp_path / "worker", RULES, gpus=["A"])
    assert len(project.build(TO_TUNE).trials) == len(threads) > 1
    assert threads[0] is threading.current_thread()
    assert threads[1] is not threading.current_thread()

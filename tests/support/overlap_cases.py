"""What an engine promises to threads, checked on a model that computes y = 2x + 1.

It needs only NumPy and the runtime. As a program, it takes a backend and an `EngineSpec`'s file.
"""

import faulthandler
import json
import multiprocessing
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

sys.path.insert(
    0, str(Path(__file__).parents[2] / "pipeline")
)  # another Python may ignore PYTHONPATH

import planforge
from planforge.backends.cuda import cuda_api, device_arrays
from planforge.backends.protocol import EngineSpec
from planforge.backends.registry import open_backend
from planforge.io import records

WIDTH, MOST_ROWS = 64, 8200
ROWS = (1, 3, 600, 1, 2, MOST_ROWS)  # 600 are returned pinned


def open_engine(backend, spec, streams):
    manifest = SimpleNamespace(inputs=spec.signature.inputs, profiles=spec.profiles)
    return planforge.Engine(manifest, open_backend(backend).load(spec), streams=streams)


def numbers(rows, seed):
    """Small whole numbers, so that every precision is exact."""
    return np.random.default_rng(seed).integers(0, 250, (rows, WIDTH), np.uint8).astype(np.float32)


def fetched(output, stream):
    array = stream.download(device_arrays.view(output, stream.handle))
    stream.wait()
    return array


def threads_get_their_own_results(engine, calls=6):
    """New shapes, and so captures, come while the other threads run."""
    start = threading.Barrier(16)

    def caller(number):
        start.wait()
        pinned, kept = engine.host_arrays({"x": (MOST_ROWS, WIDTH)})["x"], []
        for call in range(calls):
            x = given = numbers(ROWS[(number + call) % len(ROWS)], 1000 * number + call)
            if number % 2:
                given = pinned[: len(x)]
                given[...] = x
            kept.append((x, engine.run({"x": given})["y"][:]))  # only a view is kept
            assert np.array_equal(kept[-1][1], 2 * x + 1)
        return kept[::2]

    with ThreadPoolExecutor(16) as pool:
        for kept in list(pool.map(caller, range(16))):
            assert all(np.array_equal(y, 2 * x + 1) for x, y in kept)


def device_outputs_are_never_overwritten(engine):
    def caller(number):
        cuda_api.Device(0).activate()
        stream, x = cuda_api.Stream(), numbers(3, number)
        first = engine.run({"x": x}, on_device=True)["y"]
        capsule = engine.run({"x": x + 1}, on_device=True)["y"].__dlpack__()
        for call in range(40):
            later = engine.run({"x": numbers(3, 100 + call)}, on_device=True)["y"]
        assert np.array_equal(fetched(later, stream), 2 * numbers(3, 139) + 1)
        assert np.array_equal(fetched(first, stream), 2 * x + 1)
        shared = stream.download(device_arrays.from_capsule(capsule))
        stream.wait()
        assert np.array_equal(shared, 2 * x + 3)
        assert np.array_equal(engine.run({"x": first})["y"], 4 * x + 3)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(caller, range(3)))


def a_child_is_refused_and_keeps_its_arrays(engine):
    x = numbers(600, 0)
    pinned, context = engine.host_arrays({"x": x.shape}), multiprocessing.get_context("fork")
    pinned["x"][...] = x
    kept, reused = engine.run(pinned), context.Event()

    def in_child():
        reused.wait()
        assert np.array_equal(kept["y"], 2 * x + 1)
        assert np.array_equal(pinned["x"], x)
        pinned["x"][...] = -1
        messages = []
        for call, argument in [
            (engine.run, pinned),
            (engine.host_arrays, {}),
            (cuda_api.Device, 0),
        ]:
            try:
                call(argument)
            except planforge.PlanforgeError as error:
                messages.append(str(error))
        engine.close()
        assert messages == [cuda_api.FORKED] * 3

    child = context.Process(target=in_child, daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        child.start()
    kept.clear()
    pinned["x"] += 1
    assert np.array_equal(engine.run(pinned)["y"], 2 * x + 3)
    reused.set()
    child.join(30)
    assert child.exitcode == 0
    assert np.array_equal(pinned["x"], x + 1)


def closing_ends_calls_cleanly(engine):
    running = threading.Barrier(7)

    def caller(number):
        x = numbers(3, number)
        kept = engine.run({"x": numbers(600, number)})["y"]
        running.wait()
        try:
            while True:
                assert np.array_equal(engine.run({"x": x})["y"], 2 * x + 1)
        except planforge.PlanforgeError as error:
            return "is closed" in str(error) and np.array_equal(kept, 2 * numbers(600, number) + 1)

    with ThreadPoolExecutor(6) as pool:
        callers = [pool.submit(caller, number) for number in range(6)]
        try:
            running.wait(30)
        finally:
            engine.close()
        assert all(one.result() for one in callers)


def the_loading_thread_runs_too(engine):
    for rows in ROWS * 2:
        x = numbers(rows, rows)
        assert np.array_equal(engine.run({"x": x})["y"], 2 * x + 1)


CASES = (
    threads_get_their_own_results,
    the_loading_thread_runs_too,
    device_outputs_are_never_overwritten,
    a_child_is_refused_and_keeps_its_arrays,
    closing_ends_calls_cleanly,
)


def main(backend, spec_file):
    """Goes on after a failure, and returns how many there were."""
    built, failures = records.parse(EngineSpec, json.loads(Path(spec_file).read_text())), 0
    for graphs in ("off", "on"):
        spec = replace(built, knobs=built.knobs | {"cuda_graph": graphs}, max_cuda_graphs=3)
        engine = open_engine(backend, spec, streams=3)
        for case in CASES:
            began, outcome = time.perf_counter(), "passed"
            try:
                case(engine)
            except Exception:
                failures, outcome = failures + 1, f"failed\n{traceback.format_exc()}"
            seconds = time.perf_counter() - began
            print(f"cuda_graph={graphs} {case.__name__}, {seconds:.2f} s: {outcome}", flush=True)
    return failures


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(40, exit=True)  # a deadlock shows where each thread is
    sys.exit(main(*sys.argv[1:]))

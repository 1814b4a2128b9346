"""Calls that overlap on a GPU: on a simulated one everywhere, and on a real one if there is one."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from benchmarks import loader as benchmark

import planforge
from planforge.backends.cuda import cuda_api, device_arrays, gpu_session, pinned_memory
from planforge.backends.onnxruntime import cuda_provider, sessions
from planforge.backends.protocol import EngineSpec
from planforge.backends.tensorrt.library import Library
from planforge.io import records
from planforge.shapes.profile import Profile, Range
from planforge.shapes.settings import DimRange, ProfileSettings
from planforge.shapes.signature import Signature, TensorSpec
from planforge.workers.overlapping_calls import Callers, in_host_arrays
from support import graphs, overlap_cases, runtimes, simulated_gpu
from support.overlap_cases import MOST_ROWS, WIDTH, numbers
from support.projects import command

SIGNATURE = Signature(*((TensorSpec(name, "float32", ("N", WIDTH)),) for name in "xy"))
PROFILES = (Profile("main", {"x": Range((1, WIDTH), (2, WIDTH), (MOST_ROWS, WIDTH))}),)
ROUTES = [("ort_cuda", "off"), ("ort_cuda", "on"), ("tensorrt", "off"), ("tensorrt", "on")]
every_route = pytest.mark.parametrize("route", ROUTES, ids="-".join)


@pytest.fixture
def gpu(monkeypatch):
    driver = simulated_gpu.Driver()
    monkeypatch.setattr(cuda_api, "driver", driver)
    monkeypatch.setattr(cuda_api, "_idle_streams", {})
    monkeypatch.setattr(cuda_api, "_started_in", None)
    monkeypatch.setattr(cuda_api, "_thread", threading.local())
    yield driver
    assert driver.faults == []


@pytest.fixture
def route():
    return ROUTES[-1]


@pytest.fixture
def load(gpu, route, monkeypatch, tmp_path):
    (backend, graph), size, loaded = route, MOST_ROWS * WIDTH * 4, []

    def session(spec, options, provider, skipped):
        loaded.append(simulated_gpu.OrtSession(gpu, provider[1], size))
        return loaded[-1]

    def deserialize(library, *_):
        monkeypatch.setattr(library, "is_rtx", False)  # its bindings stand in for TensorRT's
        loaded.append(simulated_gpu.plan(gpu, size))
        return None, loaded[-1]

    monkeypatch.setattr(sessions, "create_session", session)
    monkeypatch.setattr(cuda_provider.OrtCuda, "__init__", lambda _: None)
    monkeypatch.setattr(cuda_provider.OrtCuda, "_preload", lambda _: None)
    monkeypatch.setattr(Library, "deserialize", deserialize)
    if backend == "tensorrt":
        backend = pytest.importorskip("tensorrt_rtx").__name__
        monkeypatch.setattr(overlap_cases.open_backend(backend)._library, "is_rtx", False)
    spec = EngineSpec(str(tmp_path), SIGNATURE, PROFILES, {"cuda_graph": graph}, max_cuda_graphs=3)

    def opened(streams, **changes):
        loaded.clear()
        engine = overlap_cases.open_engine(backend, replace(spec, **changes), streams)
        assert len(loaded) == 1  # one copy of the weights
        return engine

    yield opened
    assert getattr(loaded[0], "thread_count", 0) <= 2


@pytest.fixture
def engine(load):
    with load(3) as opened:
        yield opened


@every_route
def test_on_a_simulated_gpu(engine, gpu):
    for case in overlap_cases.CASES:
        case(engine)
    assert gpu.pinned == {}


@every_route
def test_steady_calls_allocate_nothing(engine, gpu):
    def calls():
        for rows in (1, 600, 2) * 18:
            engine.run({"x": numbers(rows, 0)})
            engine.run({"x": numbers(rows, 0)}, on_device=True)
        return gpu.allocations

    calls()
    assert calls() == calls()


def test_a_dropped_output_is_left_alone_while_a_kernel_may_read_it(engine, gpu):
    stream, x = cuda_api.Stream(), numbers(2, 0)
    gpu.stalled = stream.handle
    output = engine.run({"x": x}, on_device=True)["y"]
    assert output.__dlpack_device__() == (2, 0)
    read = stream.download(device_arrays.view(output, stream.handle))
    del output
    for _ in range(40):
        engine.run({"x": x + 1}, on_device=True)
    stream.wait()
    np.testing.assert_array_equal(read, 2 * x + 1)


@every_route
def test_an_input_on_the_device_is_read_where_it_lies(load, gpu):
    """With a CUDA graph and, once those are used up, without. Only outputs may be copied."""
    with load(1, max_cuda_graphs=1) as engine:
        stream, buffers, copied = cuda_api.Stream(), cuda_api.Buffers(), []
        copy = gpu.cuMemcpyDtoDAsync
        gpu.cuMemcpyDtoDAsync = lambda *given: copied.append(given[1]) or copy(*given)
        for seed, name in enumerate("aab"):
            x = numbers(2, seed)
            stream.copy(x, target := buffers.get(name, x.shape, x.dtype))
            stream.wait()
            np.testing.assert_array_equal(engine.run({"x": target})["y"], 2 * x + 1)
            assert target.pointer not in copied


@every_route
def test_an_output_can_come_to_the_host_while_others_would_stay(engine):
    x = numbers(2, 0)
    found = engine._session.run_on_device({"x": x}, to_host=["y"])
    np.testing.assert_array_equal(found["y"], 2 * x + 1)


def test_a_device_output_is_not_mistaken_for_the_hosts(engine):
    output = engine.run({"x": numbers(2, 0)}, on_device=True)["y"]
    with pytest.raises(TypeError, match="without `on_device`"):
        np.asarray(output)
    with pytest.raises((BufferError, RuntimeError), match="device"):
        np.from_dlpack(output)


def test_kept_outputs_pin_only_so_much(engine, gpu, monkeypatch):
    monkeypatch.setattr(pinned_memory, "_POOL_BYTES", 1 << 21)
    kept = [engine.run({"x": numbers(600, seed)})["y"] for seed in range(12)]
    assert [gpu.is_pinned(y.ctypes.data) for y in kept] == [True] * 8 + [False] * 4
    for seed, y in enumerate(kept):
        np.testing.assert_array_equal(y, 2 * numbers(600, seed) + 1)


def test_where_nothing_can_be_pinned_only_host_arrays_fails(engine, gpu):
    gpu.cuMemHostRegister = lambda *_: (simulated_gpu.INVALID,)
    overlap_cases.the_loading_thread_runs_too(engine)
    with pytest.raises(planforge.PlanforgeError, match="cannot pin 256 bytes"):
        engine.host_arrays({"x": (1, WIDTH)})


def test_a_refit_drops_the_graphs_of_every_stream(engine, monkeypatch):
    first, *others = family = engine._session._family()
    for session in family:
        session.run({"x": numbers(1, 0)})
    first._knobs["refittable"] = "on"
    monkeypatch.setattr("planforge.backends.tensorrt.refit.Refitter", lambda *given: given[4])
    assert [session.captured_graphs for session in others] == [1, 1]
    engine.refitter()(list)
    assert [session.captured_graphs for session in family] == [0, 0, 0]


@every_route
def test_staged_calls_run_on_other_threads(engine):
    calls = [one.stage({"x": numbers(2, 0)}, ["x"]) for one in engine._session._family()]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda call: [call() for _ in range(5)], calls))
    overlap_cases.the_loading_thread_runs_too(engine)


@every_route
def test_only_the_caller_uses_its_per_thread_stream(load, gpu):
    with load(1, stream=cuda_api.PER_THREAD_STREAM) as engine, ThreadPoolExecutor(1) as pool:
        pool.submit(overlap_cases.the_loading_thread_runs_too, engine).result()
        assert gpu.users[cuda_api.PER_THREAD_STREAM] == {pool.submit(threading.get_ident).result()}


@pytest.mark.parametrize("route", ROUTES[1::2], ids="-".join)
def test_the_benchmark_finds_the_gpu(load, capsys):
    benchmark.measure(load, {"x": numbers(2, 0)}, seconds=0.001, threads=2, calls=8)
    printed = capsys.readouterr().out
    assert "ordinary / (device time + plain upload)" in printed
    assert printed.count("off a lone call by 0\n") == 4


@pytest.mark.parametrize("backend", runtimes.GPU)
def test_on_a_real_gpu(bench):
    runtimes.require(bench.backend)
    text = f"""g (float[N,{WIDTH}] x) => (float[N,{WIDTH}] y) {{
        h = MatMul(x, twice)
        r = Relu(h)
        same = MatMul(r, identity)
        y = Add(same, one)
    }}"""
    identity = np.eye(WIDTH, dtype=np.float32)
    model = graphs.model(text, twice=2 * identity, identity=identity, one=identity.sum(0))
    profiles = {"main": ProfileSettings(dims={"N": DimRange(1, 600, MOST_ROWS)})}
    knobs = {} if bench.backend == "ort_cuda" else {"optimization_level": "0"}
    file = bench.folder / "spec.json"
    file.write_text(json.dumps(records.plain(bench.build(model, profiles, knobs))))
    python = runtimes.python_for(bench.backend) or sys.executable
    arguments = ("-m", "support.overlap_cases", bench.backend, file)
    printed = command(Path(__file__).parents[1], python, *arguments).stdout
    assert printed.count(" s: passed") == 2 * len(overlap_cases.CASES)


@pytest.mark.parametrize(("least", "copies"), [(1, 0), (1 << 25, 1)])
@pytest.mark.parametrize("route", ROUTES[1::2], ids="-".join)
def test_a_large_staged_input_is_timed_without_a_copy(engine, monkeypatch, least, copies):
    monkeypatch.setattr(gpu_session, "IN_PLACE_BYTES", least)
    call, copied = engine._session.stage({"x": numbers(2, 0)}), []
    call()
    monkeypatch.setattr(cuda_api.Stream, "copy", lambda *_: copied.append(1))
    call()
    assert (len(copied), engine._session.captured_graphs) == (copies, 1)


@every_route
@pytest.mark.parametrize("from_host", [False, True])
def test_a_search_times_and_checks_overlapping_calls(load, monkeypatch, from_host):
    monkeypatch.setattr(gpu_session, "IN_PLACE_BYTES", numbers(600, 0).nbytes)
    with load(1) as engine:
        session, callers = engine._session, Callers(engine._session)
        for rows in (2, 600):
            feeds = [{"x": numbers(rows, seed)} for seed in range(2)]
            feeds = [in_host_arrays(session, feed) for feed in feeds] if from_host else feeds
            callers.keep(rows, feeds, from_host)
            assert len(callers.measure(rows, 3, 0, 0, 9).call_ms) == 10  # whole passes
        worst = callers.least_alike(feeds, list(map(session.run, feeds)), 3, 12)
        callers.close()
    for feed, outputs in zip(feeds, worst, strict=True):
        np.testing.assert_array_equal(outputs["y"], 2 * feed["x"] + 1)

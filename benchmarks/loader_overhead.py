"""`planforge.load(DIR).run` beside the runtime's own call, host to host, at batch 32.

python benchmarks/loader_overhead.py DIR, with the Python that has the release's runtime.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "pipeline"))

import planforge
from planforge.io.frames import Arrays
from planforge.search.comparison import speedup


def onnx_runtime_call(session: Any, feed: Arrays) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", "-1")
    return lambda: session._session.run(None, feed, options)


def tensorrt_call(session: Any, feed: Arrays) -> Callable[[], object]:
    """Buffers and shapes are set once, which is the least that any caller can do."""
    from planforge.backends.cuda import cuda_api

    feed, stream = session._narrow(feed), session.stream
    inputs, context = session._place(feed, cuda_api.Buffers()), session._new_context(0)
    outputs = session._bind(context, inputs, cuda_api.Buffers())

    def call() -> object:
        for name, array in feed.items():
            stream.copy(array, inputs[name])
        context.execute_async_v3(stream.handle)
        results = [stream.download(array) for array in outputs.values()]
        stream.wait()
        return results

    return call


def median_ms(call: Callable[[], object]) -> float:
    times, end = [], time.perf_counter() + 0.05
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


def main(release: str) -> None:
    engine = planforge.load(release, max_cuda_graphs=0)  # a graph would flatter planforge
    manifest, session = engine.manifest, engine._session
    shapes = manifest["profiles"][0]["shapes"]
    feed = {
        s["name"]: np.ones((32, *shapes[s["name"]]["opt"][1:]), s["dtype"])
        for s in manifest["inputs"]
    }
    make = tensorrt_call if "tensorrt" in manifest["backend"]["name"] else onnx_runtime_call
    calls = {"own": make(session, feed), "planforge": lambda: engine.run(feed)}
    rounds = {name: [] for name in calls}
    for _ in range(30):
        for name in random.sample(list(calls), 2):
            rounds[name].append(median_ms(calls[name]))
    ratio = speedup(rounds["planforge"], rounds["own"])
    print(", ".join(f"{name}: {statistics.median(ms):.3f} ms" for name, ms in rounds.items()))
    print(f"overhead {ratio.value - 1:+.1%} ({ratio.low - 1:+.1%} to {ratio.high - 1:+.1%})")


if __name__ == "__main__":
    main(sys.argv[1])

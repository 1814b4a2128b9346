"""The one stream of a CUDA session that has CUDA graphs, or computes on the user's stream.

ONNX Runtime keeps graphs and library handles for each thread that calls it, and never frees them.
So only two threads do: the one that loaded the engine, and a helper on behalf of all others.
Its graphs share their scratch memory, so runs are queued on the stream whole, one after another.
"""

import itertools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import onnxruntime as ort

from planforge.backends.cuda import cuda_api
from planforge.backends.cuda.capture_lock import GPU_WORK
from planforge.backends.onnxruntime.helper_thread import HelperThread, result_of

_Result = TypeVar("_Result")


def run_options(graph_id: int = -1, waits: bool = True) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    if not waits:
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


class ComputeStream:
    def __init__(self, device: cuda_api.Device, stream: cuda_api.Stream) -> None:
        self._device, self.stream = device, stream
        self._lock, self._helper = threading.Lock(), HelperThread()
        self._thread = threading.local()  # a thread's number would be given out again
        self._thread.loaded = True
        self._graph_ids = itertools.count(1)

    def call(self, run: Callable[[], _Result], copies: cuda_api.Stream) -> _Result:
        """Queues `run` after what is on the stream `copies`, and before what is put there next."""

        def in_turn() -> _Result:
            with self._lock:
                if copies is self.stream:
                    return run()
                self.stream.follow(copies)
                try:
                    return run()
                finally:
                    copies.follow(self.stream)

        def on_helper() -> _Result:
            self._device.activate()
            return in_turn()

        if hasattr(self._thread, "loaded") or self.stream.is_per_thread:
            return in_turn()
        return result_of(self._helper.submit(on_helper))

    def graph(self, run: Callable[[Any], None]) -> Callable[[cuda_api.Stream], None]:
        """A call that replays `run`, which takes its options. Each thread's first captures it."""
        graph_id = next(self._graph_ids)
        capturing, replaying = run_options(graph_id), run_options(graph_id, waits=False)
        captured: set[bool] = set()

        def launch(copies: cuda_api.Stream) -> None:
            if (thread := hasattr(self._thread, "loaded")) in captured:
                self.call(lambda: run(replaying), copies)
            else:
                with GPU_WORK.alone():
                    self.call(lambda: run(capturing), copies)
                captured.add(thread)

        return launch

"""A GPU in host memory, with the two runtimes' calls for a model that computes y = 2x + 1.

Queued work runs as late as CUDA allows, and streams interleave, so a missing wait or a shared
buffer gives a wrong result. It tells nothing of speed, or of what the real runtimes accept.
"""

import collections
import ctypes
import itertools
import random
import threading
import time
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as real

OK, INVALID = real.CUresult.CUDA_SUCCESS, real.CUresult.CUDA_ERROR_INVALID_VALUE


def floats(pointer, shape):
    memory = (ctypes.c_float * int(np.prod(shape))).from_address(pointer)
    return np.frombuffer(memory, np.float32).reshape(shape)


class Driver:
    def __init__(self):
        self.memory, self.pinned, self.allocations = {}, {}, 0
        self.faults = []  # calls that would have spoilt another thread's capture
        self.capturing = None
        self.users = collections.defaultdict(set)  # the threads that queued work on each stream
        self._queues, self._done = collections.defaultdict(collections.deque), collections.Counter()
        self._events, self._graphs, self._recorded = {}, {}, {}
        self._lock, self._handles, self._random = (
            threading.RLock(),
            itertools.count(8),
            random.Random(0),
        )

    def __getattr__(self, name):
        value = {"cuDeviceGetName": b"GPU", "cuDeviceGetAttribute": 9}.get(name, 1)
        return getattr(real, name) if name[0] == "C" else lambda *_: (OK, value)

    def queue(self, stream, work):
        self.users[int(stream)].add(threading.get_ident())
        if self.capturing not in (None, threading.get_ident()):
            self.faults.append(work)
        with self._lock:
            self._recorded.get(int(stream), self._queues[int(stream)]).append(work)
        return (OK,)

    def kernels(self, stream, x, scratch, y, shape):
        self.queue(stream, lambda: np.multiply(floats(x, shape), 2, out=floats(scratch, shape)))
        time.sleep(0)  # lets another thread in between
        self.queue(stream, lambda: np.add(floats(scratch, shape), 1, out=floats(y, shape)))

    def _step(self, stream):
        work = self._queues[stream][0]
        if isinstance(work, tuple) and self._done[work[0]] < work[1]:
            return self._step(work[0])
        self._queues[stream].popleft()
        self._done[stream] += 1
        return isinstance(work, tuple) or work()

    def cuStreamSynchronize(self, stream):
        time.sleep(0)
        with self._lock:
            while self._queues[int(stream)]:
                busy = [s for s, queued in self._queues.items() if queued and s != self.stalled]
                self._step(self._random.choice([*busy, int(stream)]))
        return (OK,)

    stalled = None  # a stream that advances only when it is waited for

    def cuCtxSynchronize(self):
        for stream in list(self._queues):
            self.cuStreamSynchronize(stream)
        return (OK,)

    def cuStreamCreate(self, flags):
        return OK, next(self._handles)

    cuEventCreate = cuStreamCreate

    def cuEventRecord(self, event, stream):
        with self._lock:
            stream = int(stream)
            self._events[event] = (stream, self._done[stream] + len(self._queues[stream]))
        return (OK,)

    def cuStreamWaitEvent(self, stream, event, flags):
        return self.queue(stream, self._events[event])

    def cuMemAlloc(self, size):
        block = np.full(size, 255, np.uint8)
        self.memory[block.ctypes.data] = block
        self.allocations += 1
        return OK, block.ctypes.data

    def cuMemFree(self, pointer):
        self.cuCtxSynchronize()
        del self.memory[pointer]

    def cuMemHostRegister(self, address, size, flags):
        self.pinned[address] = size
        self.allocations += 1
        return (OK,)

    def cuMemHostUnregister(self, address):
        del self.pinned[address]

    def is_pinned(self, address):
        return any(0 <= address - start < size for start, size in self.pinned.copy().items())

    def cuPointerGetAttribute(self, kind, pointer):
        return (OK if pointer in self.memory or self.is_pinned(pointer) else INVALID), 0

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        return self.queue(stream, lambda: ctypes.memmove(target, source, size))

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        source = source if self.is_pinned(source) else ctypes.string_at(source, size)
        return self.cuMemcpyDtoDAsync(target, source, size, stream)

    cuMemcpyDtoHAsync = cuMemcpyDtoDAsync

    def cuStreamBeginCapture(self, stream, mode):
        self.capturing, self._recorded[int(stream)] = threading.get_ident(), []
        time.sleep(0.001)
        return (OK,)

    def cuStreamEndCapture(self, stream):
        self.capturing = None
        return OK, self._recorded.pop(int(stream))

    def cuGraphInstantiate(self, graph, flags):
        return OK, graph

    def cuGraphLaunch(self, graph, stream):
        for work in graph:
            self.queue(stream, work)
            time.sleep(0)
        return (OK,)


class Context:
    def __init__(self, gpu):
        self._gpu, self._shape, self._pointers = gpu, (-1, -1), {}

    def set_device_memory(self, pointer, size):
        self._scratch = pointer

    def set_optimization_profile_async(self, profile, stream):
        return True

    def get_tensor_shape(self, name):
        return self._shape

    def set_input_shape(self, name, shape):
        self._shape = shape
        return True

    def set_tensor_address(self, name, pointer):
        self._pointers[name] = pointer
        return True

    def execute_async_v3(self, stream):
        x, y = self._pointers["x"], self._pointers["y"]
        self._gpu.kernels(stream, x, self._scratch, y, self._shape)
        return True


def plan(gpu, scratch_bytes):
    return SimpleNamespace(
        num_io_tensors=2,
        get_tensor_name="xy".__getitem__,
        get_tensor_dtype=lambda name: SimpleNamespace(name="FLOAT"),
        device_memory_size=scratch_bytes,
        create_execution_context=lambda _: Context(gpu),
    )


class Binding(dict):
    def bind_input(self, name, kind, device, dtype=None, shape=None, pointer=None):
        self[name] = (pointer, shape)

    bind_output = bind_input

    def clear_binding_outputs(self):
        self.pop("y", None)

    def get_outputs(self):
        pointer, shape = self["y"]
        return [SimpleNamespace(data_ptr=lambda: pointer, shape=lambda: shape)]


class OrtSession:
    """On a given stream, all runs share their memory, and each thread has its own graphs."""

    io_binding = Binding

    def __init__(self, gpu, options, scratch_bytes):
        self._gpu, self._stream = gpu, int(options.get("user_compute_stream", 0))
        self._arena = [np.empty(scratch_bytes, np.uint8) for _ in range(2)]
        self._thread, self.thread_count = threading.local(), 0

    def get_providers(self):
        return ["CUDAExecutionProvider"]

    def get_provider_options(self):
        return {"CUDAExecutionProvider": {}}

    def get_provider_graph_assignment_info(self):
        return []

    def run(self, names, feed, options):
        return [2 * feed["x"] + 1]

    def run_with_iobinding(self, binding, options):
        gpu, (x, shape) = self._gpu, binding["x"]
        if not self._stream:
            binding["kept"] = y = 2 * floats(x, shape) + 1
            binding["y"] = (y.ctypes.data, shape)
            return
        if not hasattr(self._thread, "graphs"):
            self._thread.graphs = {}
            self.thread_count += 1
        graph_id, graphs = options.get_run_config_entry("gpu_graph_id"), self._thread.graphs
        first, second = (block.ctypes.data for block in self._arena)
        if graph_id == "-1":
            binding["y"] = (first, shape)
            gpu.kernels(self._stream, x, second, first, shape)
            gpu.cuStreamSynchronize(self._stream)
            return
        if graph_id not in graphs:
            gpu.cuStreamBeginCapture(self._stream, None)
            gpu.kernels(self._stream, x, first, binding["y"][0], shape)
            graphs[graph_id] = gpu.cuStreamEndCapture(self._stream)[1]
        gpu.cuGraphLaunch(graphs[graph_id], self._stream)

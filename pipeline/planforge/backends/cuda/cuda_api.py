"""The few CUDA driver calls that running an engine takes.

The driver API needs no CUDA toolkit, and shares the primary context with the runtimes.
"""

import math
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver

from planforge.backends.protocol import DeviceFault, Refused, Unavailable
from planforge.io.frames import Array

FORKED = (
    "this process was forked after CUDA had started, so it cannot use the GPU. Start processes "
    "with multiprocessing's `spawn`, or fork before anything uses CUDA and load the release after."
)
PER_THREAD_STREAM = 2  # this handle means another stream in each thread
_started_in: int | None = None  # a process
_thread = threading.local()


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise DeviceFault(f"CUDA reported {result[0].name}.")
    return result[1] if len(result) > 1 else None


def _free_with(owner: object, free: Callable[[Any], object], handle: Any, *kept: object) -> None:
    process, context, api = os.getpid(), _checked(driver.cuCtxGetCurrent()), driver

    def finalize(_: object) -> None:
        """The collector calls this on any thread, even during a capture, and in forked children."""
        if process == os.getpid():
            relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            mode = api.cuThreadExchangeStreamCaptureMode(relaxed)[1]
            api.cuCtxPushCurrent(context)
            free(handle)
            api.cuCtxPopCurrent()
            api.cuThreadExchangeStreamCaptureMode(relaxed if mode is None else mode)

    weakref.finalize(owner, finalize, kept).atexit = False


def _start() -> None:
    global _started_in
    # In a child the driver is not even asked, as its locks may be held. Where another library
    # started CUDA in the parent, only the driver knows.
    if _started_in not in (None, os.getpid()):
        raise Refused(FORKED)
    if (result := driver.cuInit(0))[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise Refused(FORKED)
    _checked(result)
    _started_in = os.getpid()


class Device:
    def __init__(self, index: int) -> None:
        try:
            _start()
        except (RuntimeError, OSError, DeviceFault) as error:
            reason = str(error).rstrip(".") if isinstance(error, DeviceFault) else "no driver"
            raise Unavailable(
                f"no NVIDIA GPU can be used ({reason}). Check that `nvidia-smi` lists one and "
                "that CUDA_VISIBLE_DEVICES does not hide it."
            ) from None
        count = _checked(driver.cuDeviceGetCount())
        if not 0 <= index < count:
            raise Unavailable(f"there is no GPU {index}. Choose a device from 0 to {count - 1}.")
        self._handle = _checked(driver.cuDeviceGet(index))
        self.index, self._context = index, None

    @property
    def name(self) -> str:
        return str(_checked(driver.cuDeviceGetName(256, self._handle)).split(b"\0")[0].decode())

    @property
    def compute_capability(self) -> tuple[int, int]:
        kinds = driver.CUdevice_attribute
        major, minor = (
            _checked(driver.cuDeviceGetAttribute(kind, self._handle))
            for kind in (
                kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        return major, minor

    @property
    def cuda_version(self) -> str:
        """The newest CUDA that the driver supports."""
        version = _checked(driver.cuDriverGetVersion())
        return f"{version // 1000}.{version % 1000 // 10}"

    @property
    def free_memory(self) -> int:
        return int(_checked(driver.cuMemGetInfo()))

    def holds(self, pointer: int) -> bool:
        kind = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, index = driver.cuPointerGetAttribute(kind, pointer)
        return bool(status == driver.CUresult.CUDA_SUCCESS and index == self.index)

    def activate(self) -> None:
        """Makes this the calling thread's device."""
        if self._context is None:
            self._context = _checked(driver.cuDevicePrimaryCtxRetain(self._handle))
        _checked(driver.cuCtxSetCurrent(self._context))
        if not hasattr(_thread, "ignores_captures"):
            # By default, another thread's capture can forbid this one to allocate or to wait.
            mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            _checked(driver.cuThreadExchangeStreamCaptureMode(mode))
            _thread.ignores_captures = True

    def wait(self) -> None:
        """For all streams of this process. It spoils a capture in any thread."""
        _checked(driver.cuCtxSynchronize())


class Memory:
    def __init__(self, size: int) -> None:
        self.size = size
        # An empty tensor still needs an address.
        self.pointer = int(_checked(driver.cuMemAlloc(max(size, 1))))
        _free_with(self, driver.cuMemFree, self.pointer)


def block_size(size: int) -> int:
    """A power of two, so that a few sizes of block serve all shapes."""
    return max(1 << (size - 1).bit_length(), 4096)


def pin(owner: object, memory: object, address: int, size: int) -> str | None:
    """Pins `memory` for as long as `owner` lives. Returns CUDA's error, if it cannot."""
    status = driver.cuMemHostRegister(address, size, driver.CU_MEMHOSTREGISTER_PORTABLE)[0]
    if status != driver.CUresult.CUDA_SUCCESS:
        return str(status.name)
    _free_with(owner, driver.cuMemHostUnregister, address, memory)
    return None


@dataclass(frozen=True)
class DeviceArray:
    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object  # keeps the memory alive

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Buffers:
    """Device memory by tensor name. It only grows, so a steady workload allocates nothing."""

    def __init__(self) -> None:
        self._memory: dict[str, Memory] = {}

    def get(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        size = math.prod(shape) * dtype.itemsize
        if name not in self._memory or self._memory[name].size < size:
            self._memory[name] = Memory(size)
        return DeviceArray(self._memory[name].pointer, shape, dtype, self._memory[name])


# By context. Streams are reused, never destroyed: a runtime may be collected after its stream.
_idle_streams: dict[int, list[int]] = {}


class Stream:
    def __init__(self, handle: int | None = None) -> None:
        if handle is None:
            idle = _idle_streams.setdefault(int(_checked(driver.cuCtxGetCurrent())), [])
            try:
                handle = idle.pop()
            except IndexError:
                flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
                handle = int(_checked(driver.cuStreamCreate(flags)))
            weakref.finalize(self, idle.append, handle).atexit = False
        self.handle = handle
        self._stream = driver.CUstream(handle)
        self._event: Any = None
        self.is_per_thread = handle == PER_THREAD_STREAM

    def follow(self, other: "Stream") -> None:
        """Later work on this stream waits for what is on `other` now. The host does not."""
        if self._event is None:
            flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self._event = _checked(driver.cuEventCreate(flags))
            _free_with(self, driver.cuEventDestroy, self._event)
        _checked(driver.cuEventRecord(self._event, other._stream))
        _checked(driver.cuStreamWaitEvent(self._stream, self._event, 0))

    def wait(self) -> None:
        _checked(driver.cuStreamSynchronize(self._stream))

    def copy(self, source: Array | DeviceArray, target: DeviceArray) -> None:
        size = target.nbytes
        if size and isinstance(source, DeviceArray):
            _checked(driver.cuMemcpyDtoDAsync(target.pointer, source.pointer, size, self._stream))
        elif size and isinstance(source, np.ndarray):
            _checked(
                driver.cuMemcpyHtoDAsync(target.pointer, source.ctypes.data, size, self._stream)
            )

    def download(self, source: DeviceArray, allocate: Callable[..., Array] = np.empty) -> Array:
        """The array is complete once the stream has been waited for."""
        array = allocate(source.shape, source.dtype)
        if array.nbytes:
            address = array.ctypes.data
            _checked(driver.cuMemcpyDtoHAsync(address, source.pointer, array.nbytes, self._stream))
        return array

    def capture(self, enqueue: Callable[[], object]) -> Callable[[], None]:
        """Records what `enqueue` puts on the stream as a CUDA graph, and returns its replay."""
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _checked(driver.cuStreamBeginCapture(self._stream, mode))
        try:
            enqueue()
        finally:
            status, graph = driver.cuStreamEndCapture(self._stream)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise Refused(f"this engine cannot be captured as a CUDA graph ({status.name}).")
        executable = _checked(driver.cuGraphInstantiate(graph, 0))
        _checked(driver.cuGraphDestroy(graph))

        def replay() -> None:
            _checked(driver.cuGraphLaunch(executable, self._stream))

        _free_with(replay, driver.cuGraphExecDestroy, executable)
        return replay

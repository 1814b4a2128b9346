"""The few CUDA driver calls that running an engine takes.

The driver API needs no CUDA toolkit, and shares the primary context with the runtimes.
"""

import ctypes
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver

from planforge.backends.protocol import DeviceFault, Refused, Unavailable
from planforge.io.frames import Array


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise DeviceFault(f"CUDA reported {result[0].name}.")
    return result[1] if len(result) > 1 else None


class Device:
    def __init__(self, index: int) -> None:
        try:
            _checked(driver.cuInit(0))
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
        self._index, self._context = index, None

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
        return bool(status == driver.CUresult.CUDA_SUCCESS and index == self._index)

    def activate(self) -> None:
        """Makes this the calling thread's device."""
        if self._context is None:
            self._context = _checked(driver.cuDevicePrimaryCtxRetain(self._handle))
        _checked(driver.cuCtxSetCurrent(self._context))


class Memory:
    def __init__(self, size: int) -> None:
        self.size = size
        # An empty tensor still needs an address.
        self.pointer = int(_checked(driver.cuMemAlloc(max(size, 1))))
        weakref.finalize(self, driver.cuMemFree, self.pointer).atexit = False


def pinned_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    size = max(math.prod(shape) * dtype.itemsize, 1)
    pointer = int(_checked(driver.cuMemHostAlloc(size, driver.CU_MEMHOSTALLOC_PORTABLE)))
    memory = (ctypes.c_char * size).from_address(pointer)
    weakref.finalize(memory, driver.cuMemFreeHost, pointer).atexit = False
    return np.ndarray(shape, dtype, memory)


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

    def wait(self) -> None:
        _checked(driver.cuStreamSynchronize(self._stream))

    def copy(self, source: Array | DeviceArray, target: DeviceArray) -> None:
        size = target.nbytes
        if size and isinstance(source, DeviceArray):
            _checked(driver.cuMemcpyDtoDAsync(target.pointer, source.pointer, size, self._stream))
        elif size and isinstance(source, np.ndarray):
            address = source.ctypes.data_as(ctypes.c_void_p).value
            _checked(driver.cuMemcpyHtoDAsync(target.pointer, address, size, self._stream))

    def download(self, source: DeviceArray) -> Array:
        """The array is complete once the stream has been waited for."""
        array = np.empty(source.shape, source.dtype)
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

        weakref.finalize(replay, driver.cuGraphExecDestroy, executable).atexit = False
        return replay

"""Outputs that stay on the GPU, for other libraries to use in place."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from planforge.backends.cuda import cuda_api, device_arrays
from planforge.backends.cuda.capture_lock import GPU_WORK
from planforge.backends.cuda.cuda_api import DeviceArray, Memory

_SPARE_BLOCKS, _SPARE_BYTES = 16, 1 << 28  # of each size


class DeviceOutput:
    """A finished array, which offers DLPack and the CUDA array interface."""

    def __init__(
        self, like: DeviceArray, memory: Memory, device: int, dropped: list[Memory]
    ) -> None:
        self.shape, self.dtype = like.shape, like.dtype
        self._memory, self._device, self._dropped = memory, device, dropped

    def __del__(self) -> None:
        self._dropped.append(self._memory)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on GPU {self._device}>"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self._memory.pointer, False)
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}

    def __dlpack_device__(self) -> tuple[int, int]:
        return device_arrays.PLAIN_CUDA, self._device

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: object = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array is only shared where it lies. Copy it afterwards.")
        # NumPy writes the capsule, and keeps this object alive for it. It reads no value.
        holder = SimpleNamespace(__array_interface__=self.__cuda_array_interface__, owner=self)
        return device_arrays.moved_to_gpu(np.asarray(holder).__dlpack__(), self._device)

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        raise TypeError("this array is on the GPU. For NumPy's, call `run` without `on_device`.")


class DevicePool:
    """Allocating takes longer than a call, so memory is used again once its array is dropped."""

    def __init__(self, device: cuda_api.Device) -> None:
        self._device = device
        self._dropped: dict[int, list[Memory]] = {}
        self._idle: dict[int, list[Memory]] = {}

    def copy_of(self, source: DeviceArray, stream: cuda_api.Stream) -> DeviceOutput:
        """It is complete once the stream has been waited for."""
        size = cuda_api.block_size(source.nbytes)
        idle, dropped = self._idle.setdefault(size, []), self._dropped.setdefault(size, [])
        if not idle and len(dropped) >= min(_SPARE_BLOCKS, max(_SPARE_BYTES // size, 1)):
            # A caller drops an array as soon as the kernels that read it are queued, on a stream
            # that we do not know. One wait for the whole device serves many such arrays.
            waiting = [dropped.pop() for _ in range(len(dropped))]
            with GPU_WORK.alone():
                self._device.wait()
            idle += waiting[:_SPARE_BLOCKS]
        memory = idle.pop() if idle else Memory(size)
        stream.copy(source, DeviceArray(memory.pointer, source.shape, source.dtype, memory))
        return DeviceOutput(source, memory, self._device.index, dropped)

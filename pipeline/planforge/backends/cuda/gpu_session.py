"""What the GPU backends share: moving tensors, and a bounded cache of CUDA graphs."""

import abc
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from planforge.backends.cuda import cuda_api, device_arrays, pinned_memory
from planforge.backends.cuda.capture_lock import GPU_WORK
from planforge.backends.cuda.cuda_api import DeviceArray
from planforge.backends.cuda.device_outputs import DevicePool
from planforge.backends.cuda.pinned_memory import PinnedPool
from planforge.backends.hardware import driver_version
from planforge.backends.protocol import EngineSpec, Platform, Refused, Session
from planforge.io.frames import Array, Arrays
from planforge.shapes.signature import Shape, TensorSpec

Tensors = Mapping[str, Array | DeviceArray]
BULKY_BYTES = 1 << 17  # from here on, one more copy on the host shows in a call's time
# A staged input of this size is read where it lies, as a caller's is. Smaller ones are copied, so
# that the many of one shape share a CUDA graph.
IN_PLACE_BYTES = 1 << 25
_GpuSession = TypeVar("_GpuSession", bound="GpuSession")


def gpu_platform(name: str, device: cuda_api.Device, versions: dict[str, str]) -> Platform:
    versions = {**versions, "driver": driver_version(), "driver_cuda": device.cuda_version}
    return Platform(name, versions, device.name, "{}.{}".format(*device.compute_capability))


@dataclass(frozen=True)
class Replay:
    inputs: dict[str, DeviceArray]
    outputs: dict[str, DeviceArray]
    launch: Callable[[], None]


class GpuSession(Session):
    prefers_few_shapes = True
    fork_problem = cuda_api.FORKED

    def __init__(self, spec: EngineSpec, captures_graphs: bool) -> None:
        super().__init__(spec)
        self.device = cuda_api.Device(spec.device)
        self.device.activate()
        self._free_before = self.device.free_memory
        self.stream = cuda_api.Stream(spec.stream)
        self._graph_limit = spec.max_cuda_graphs if captures_graphs else 0
        self._on_host = {s.name for s in spec.signature.inputs if s.is_shape_tensor}
        self._output_types = {s.name: np.dtype(s.dtype) for s in spec.signature.outputs}
        self._reset_memory()

    def _reset_memory(self) -> None:
        self._replays: dict[tuple[object, ...], Replay] = {}
        self._inputs, self._outputs = cuda_api.Buffers(), cuda_api.Buffers()
        self._host_outputs, self._device_outputs = PinnedPool(), DevicePool(self.device)

    @property
    def captured_graphs(self) -> int:
        return len(self._replays)

    def another(self: _GpuSession) -> _GpuSession:
        with GPU_WORK.alone():
            self.device.activate()
            return super().another()

    def device_memory(self) -> int:
        self.device.activate()
        return max(self._free_before - self.device.free_memory, 0)

    def host_array(self, shape: Shape, dtype: Any) -> Array:
        with GPU_WORK:
            self.device.activate()
            return pinned_memory.new_array(shape, np.dtype(dtype))

    def on_host(self, array: Any) -> Array:
        if isinstance(array, DeviceArray):
            with GPU_WORK:
                array = self.stream.download(array)
                self.stream.wait()
        return np.asarray(array)

    def stage(
        self, feed: Mapping[str, Any], from_host: Collection[str] = ()
    ) -> Callable[[], object]:
        profile, arrays = self._admit(feed)
        arrays = self._narrow(arrays)
        with GPU_WORK:
            self.device.activate()
            placed = {**self._place(arrays, cuda_api.Buffers())}
            placed |= {name: arrays[name] for name in from_host}
            self.stream.wait()
        in_place = sum(array.nbytes for array in arrays.values()) >= IN_PLACE_BYTES

        def call() -> None:
            with GPU_WORK:
                self.device.activate()
                self._launch(profile, placed, in_place)
                self.stream.wait()

        return call

    def close(self) -> None:
        with GPU_WORK:
            self.device.activate()
            super().close()

    def _separate(self) -> None:
        self.stream = cuda_api.Stream()
        self._reset_memory()

    def _close(self) -> None:
        self._reset_memory()

    def _take(self, spec: TensorSpec, array: Any) -> Any:
        if not isinstance(array, (np.ndarray, DeviceArray)):
            with GPU_WORK:
                self.device.activate()
                array = device_arrays.view(array, self.stream.handle)
        if not isinstance(array, DeviceArray):
            return super()._take(spec, array)
        if spec.is_shape_tensor:
            raise Refused(f"input {spec.name!r} decides a shape, so it must be on the host.")
        if array.dtype != (wanted := self._device_type(spec)):
            raise Refused(
                f"input {spec.name!r} is {array.dtype}. On the device it must be {wanted}."
            )
        if array.size and not self.device.holds(array.pointer):
            raise Refused(f"input {spec.name!r} is not on GPU {self.spec.device}. Move it there.")
        return array

    def _device_type(self, spec: TensorSpec) -> np.dtype[Any]:
        return np.dtype(spec.dtype)

    def _run(self, profile: int, feed: Arrays) -> Arrays:
        outputs = self._call(profile, feed, self._output_types)
        for name, array in outputs.items():
            if array.nbytes < BULKY_BYTES or array.dtype != self._output_types[name]:
                outputs[name] = array.astype(self._output_types[name])  # frees its pinned block
        return outputs

    def _run_on_device(
        self, profile: int, feed: Arrays, to_host: Collection[str]
    ) -> dict[str, Any]:
        return self._call(profile, feed, to_host)

    def _fetch(self, array: DeviceArray, to_host: bool) -> Any:
        if to_host:
            return self.stream.download(array, self._host_outputs.array)
        return self._device_outputs.copy_of(array, self.stream)

    def _call(self, profile: int, feed: Arrays, to_host: Collection[str]) -> dict[str, Any]:
        """Nothing waits before the end, so all after the first upload hides behind the GPU."""
        feed, outputs = self._narrow(feed), {}
        with GPU_WORK:
            self.device.activate()
            try:
                computed = self._launch(profile, feed, in_place=True)
                for name in self._output_types:
                    outputs[name] = self._fetch(computed[name], name in to_host)
            finally:  # after an error too, no copy may outlive its arrays
                self.stream.wait()
        return outputs

    def _place(self, feed: Tensors, buffers: cuda_api.Buffers) -> Tensors:
        placed = dict(feed)
        for name, array in feed.items():
            if isinstance(array, np.ndarray) and name not in self._on_host:
                placed[name] = target = buffers.get(name, array.shape, array.dtype)
                self.stream.copy(array, target)
        return placed

    def _launch(
        self, profile: int, feed: Tensors, in_place: bool = False
    ) -> dict[str, DeviceArray]:
        """With `in_place`, a graph reads a device array where it lies, so is tied to it."""
        kept = {n: a for n, a in feed.items() if in_place and isinstance(a, DeviceArray)}
        key = tuple((a.shape, kept[n].pointer) if n in kept else a.shape for n, a in feed.items())
        # The first shapes seen get the graphs. Evicting would recapture on every call once a
        # workload has more shapes than the cache, which is far slower than having no graph.
        replay = self._replays.get(key)
        if replay is None and len(self._replays) >= self._graph_limit:
            return self._enqueue(profile, self._place(feed, self._inputs))
        if replay is None:
            buffers = cuda_api.Buffers()
            inputs = {
                n: replace(kept[n], owner=None) if n in kept else buffers.get(n, a.shape, a.dtype)
                for n, a in feed.items()
            }
            self._fill(inputs, feed)
            self.stream.wait()
            with GPU_WORK.alone():
                replay = self._replays[key] = self._capture(profile, inputs)
        self._fill(replay.inputs, feed)
        replay.launch()
        return replay.outputs

    def _fill(self, inputs: dict[str, DeviceArray], feed: Tensors) -> None:
        for name, target in inputs.items():
            if target.owner is not None:
                self.stream.copy(feed[name], target)

    def _narrow(self, feed: Arrays) -> Arrays:
        """`feed` in the types that the engine really has."""
        return feed

    @abc.abstractmethod
    def _enqueue(self, profile: int, feed: Tensors) -> dict[str, DeviceArray]: ...

    @abc.abstractmethod
    def _capture(self, profile: int, inputs: dict[str, DeviceArray]) -> Replay: ...

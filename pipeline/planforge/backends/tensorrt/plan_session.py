"""Running a plan."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from planforge.backends.cuda import cuda_api
from planforge.backends.cuda.capture_lock import GPU_WORK
from planforge.backends.cuda.cuda_api import DeviceArray
from planforge.backends.cuda.gpu_session import GpuSession, Replay, Tensors
from planforge.backends.protocol import PLAN_FILE, EngineSpec, Layer, Refused
from planforge.backends.tensorrt import compat, refit
from planforge.backends.tensorrt.builder_knobs import live_knobs
from planforge.backends.tensorrt.library import NUMPY_TYPES, Library
from planforge.io.frames import Arrays
from planforge.routes.knob import with_defaults
from planforge.shapes.signature import TensorSpec


def _late_output(trt: Any) -> Any:
    """Receives an output whose shape is known only once the engine has run."""

    class LateOutput(trt.IOutputAllocator):  # type: ignore[misc]
        memory: cuda_api.Memory | None = None
        shape: tuple[int, ...] = ()

        def reallocate_output(self, name: str, old: int, size: int, *_: int) -> int:
            if self.memory is None or self.memory.size < size:
                self.memory = cuda_api.Memory(size)
            return self.memory.pointer

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return LateOutput()


class PlanSession(GpuSession):
    def __init__(self, library: Library, spec: EngineSpec) -> None:
        self._library = library
        self._knobs = with_defaults(live_knobs(library), spec.knobs)
        # TensorRT-RTX captures graphs itself, in step with its just-in-time compiler.
        super().__init__(spec, self._knobs["cuda_graph"] == "on" and not library.is_rtx)
        folder = Path(spec.folder)
        self._runtime, self._engine = library.deserialize(folder / PLAN_FILE, spec)
        if self._knobs["strip_weights"] == "on":
            refit.fill_stripped(library, self._engine, folder)
        self._plan_size = sum(file.stat().st_size for file in folder.glob("model.*"))
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        kinds = {name: self._engine.get_tensor_dtype(name).name for name in names}
        self._dtypes = {name: np.dtype(NUMPY_TYPES[k]) for name, k in kinds.items()}
        self._real_inputs = [
            replace(one, dtype=self._dtypes[one.name].name) for one in spec.signature.inputs
        ]
        self._start()

    def _separate(self) -> None:
        super()._separate()
        self._start()

    def _start(self) -> None:
        size = 0 if self._library.is_rtx else compat.scratch_size(self._engine)
        self._scratch = cuda_api.Memory(size)
        self._rtx_config = self._configure_rtx() if self._library.is_rtx else None
        self._contexts: dict[int, Any] = {}
        self._late: dict[str, Any] = {}
        self._last_bound: tuple[object, dict[str, DeviceArray]] = (None, {})

    def device_memory(self) -> int:
        """Weights and activations. Unlike the driver's count, other processes cannot disturb it."""
        return self._plan_size + compat.scratch_size(self._engine) * len(self._family())

    def refitter(self, validate: bool, threads: int | None, guard: Any) -> refit.Refitter:
        if self._knobs["refittable"] != "on":  # a stripped plan would take only its own values
            raise Refused(refit.NOT_REFITTABLE)

        def on_device(action: Callable[[], None]) -> None:
            with GPU_WORK:
                self.device.activate()
                for session in self._family():
                    session._replays.clear()  # a small weight may be among a kernel's arguments
                    session._contexts.clear()
                    session._late.clear()
                action()

        self.device.activate()
        return refit.Refitter(
            self._library,
            self._engine,
            validate,
            threads,
            lambda action: guard(lambda: on_device(action)),
            [session.stream for session in self._family()],
        )

    def layers(self, feed: Arrays) -> list[Layer]:
        least: dict[str, float] = {}

        class Profiler(self._library.trt.IProfiler):  # type: ignore[misc,name-defined]
            def report_layer_time(self, name: str, ms: float) -> None:
                least[name] = min(least.get(name, ms), ms)

        self.run(feed)
        profiler = Profiler()
        for context in self._contexts.values():
            context.profiler = profiler
        for _ in range(5):
            self.run(feed)
        return [Layer(name, "", ms) for name, ms in least.items()]

    def _device_type(self, spec: TensorSpec) -> np.dtype[Any]:
        return self._dtypes[spec.name]

    def _configure_rtx(self) -> Any:
        trt, config = self._library.trt, self._engine.create_runtime_config()
        config.dynamic_shapes_kernel_specialization_strategy = getattr(
            trt.DynamicShapesKernelSpecializationStrategy, self._knobs["specialization"].upper()
        )
        if self._knobs["cuda_graph"] == "on" and self.spec.max_cuda_graphs:
            config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self._kernel_cache = config.create_runtime_cache()  # shared by the profiles' contexts
        config.set_runtime_cache(self._kernel_cache)
        return config

    def _new_context(self, profile: int) -> Any:
        if self._rtx_config is not None:
            context = self._engine.create_execution_context(self._rtx_config)
        else:
            trt = self._library.trt
            context = compat.context_on_scratch(trt, self._engine, self._scratch.pointer)
        failure = "could not create an execution context"
        with self._library.refusing(failure):
            if context is None or not context.set_optimization_profile_async(
                profile, self.stream.handle
            ):
                raise self._library.refusal(failure)
        return context

    def _narrow(self, feed: Arrays) -> Arrays:
        # Before version 10, TensorRT has no INT64.
        return {spec.name: spec.convert(feed[spec.name]) for spec in self._real_inputs}

    def _bind(
        self, context: Any, feed: Tensors, buffers: cuda_api.Buffers
    ) -> dict[str, DeviceArray]:
        """Returns the outputs whose shapes are known in advance."""
        for name, array in feed.items():
            pointer = array.pointer if isinstance(array, DeviceArray) else array.ctypes.data
            # Setting a shape makes TensorRT work the others out again, even if it is the same.
            fits = tuple(context.get_tensor_shape(name)) == array.shape
            fits = fits or context.set_input_shape(name, array.shape)
            if not (fits and context.set_tensor_address(name, pointer)):
                raise self._library.refusal(f"refused input {name!r}")
        outputs = {}
        for spec in self.spec.signature.outputs:
            shape = tuple(context.get_tensor_shape(spec.name))
            if -1 in shape and spec.name not in self._late:
                self._late[spec.name] = _late_output(self._library.trt)
            if spec.name in self._late:  # after a run, TensorRT reports that run's shape instead
                context.set_output_allocator(spec.name, self._late[spec.name])
            else:
                outputs[spec.name] = buffers.get(spec.name, shape, self._dtypes[spec.name])
                context.set_tensor_address(spec.name, outputs[spec.name].pointer)
        return outputs

    def _execute(self, context: Any) -> None:
        if not context.execute_async_v3(self.stream.handle):
            raise self._library.refusal("could not run the engine")

    def _enqueue(self, profile: int, feed: Tensors) -> dict[str, DeviceArray]:
        if profile not in self._contexts:
            with GPU_WORK.alone():  # it changes the engine, which other threads are running
                self._contexts[profile], self._last_bound = self._new_context(profile), (None, {})
        # A shape tensor is on the host, and its values count too.
        placed = [(a.pointer, a.shape) for a in feed.values() if isinstance(a, DeviceArray)]
        if self._late or self._on_host or self._last_bound[0] != (profile, placed):
            self._last_bound = (None, {})  # in case TensorRT refuses them half way
            bound = self._bind(self._contexts[profile], feed, self._outputs)
            self._last_bound = ((profile, placed), bound)
        outputs = dict(self._last_bound[1])
        self._execute(self._contexts[profile])
        for name, late in self._late.items():
            pointer = late.memory.pointer if late.memory else 0
            outputs.setdefault(
                name, DeviceArray(pointer, late.shape, self._dtypes[name], late.memory)
            )
        return outputs

    def _capture(self, profile: int, inputs: dict[str, DeviceArray]) -> Replay:
        # A graph freezes its context's state, so it cannot share a context with another shape.
        context = self._new_context(profile)
        outputs = self._bind(context, inputs, cuda_api.Buffers())
        self._execute(context)  # TensorRT finishes setting up for a shape on its first run
        self.stream.wait()
        replay = self.stream.capture(lambda: self._execute(context))
        self._contexts[-1 - self.captured_graphs] = context
        return Replay(inputs, outputs, replay)

    def _close(self) -> None:
        super()._close()
        self._contexts.clear()
        self._late.clear()
        self._last_bound = (None, {})
        self._scratch = cuda_api.Memory(0)
        self._rtx_config = self._engine = None

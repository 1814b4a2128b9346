"""ONNX Runtime's CUDA provider, with every silent way back to the CPU closed."""

import contextlib
import io
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime as ort

from planforge.backends.cuda import cuda_api
from planforge.backends.cuda.capture_lock import GPU_WORK
from planforge.backends.cuda.cuda_api import DeviceArray
from planforge.backends.cuda.gpu_session import (
    BULKY_BYTES,
    GpuSession,
    Replay,
    Tensors,
    gpu_platform,
)
from planforge.backends.hardware import toolkit_versions
from planforge.backends.onnxruntime import sessions
from planforge.backends.onnxruntime.compute_stream import ComputeStream, run_options
from planforge.backends.onnxruntime.providers import ORT_CUDA
from planforge.backends.onnxruntime.session_knobs import CUDA_KNOBS, provider_options
from planforge.backends.protocol import (
    Backend,
    BackendInfo,
    EngineSpec,
    Layer,
    Platform,
    Refused,
    Session,
    Unavailable,
)
from planforge.io.frames import Arrays
from planforge.routes.knob import with_defaults

PROVIDER = "CUDAExecutionProvider"
# ONNX Runtime moves arithmetic on shapes to the CPU on purpose, because it is faster there.
_SHAPE_OPS = frozenset(
    "Abs Add And Cast Ceil Clip Concat ConstantOfShape Div Equal Expand Flatten Floor Gather "
    "Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Pow Range "
    "Reciprocal ReduceMax ReduceMin ReduceProd Reshape ScatterND Shape Size Slice Split Sqrt "
    "Squeeze Sub Tile Transpose Unsqueeze Where".split()
)


class CudaSession(GpuSession):
    """All of an engine's sessions share one of ONNX Runtime's, which holds the weights."""

    def __init__(self, spec: EngineSpec) -> None:
        knobs = with_defaults(CUDA_KNOBS, spec.knobs)
        has_graphs = knobs["cuda_graph"] == "on"
        super().__init__(spec, has_graphs)
        options = sessions.session_options(spec, knobs)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        # Left to itself, ONNX Runtime gives each of several overlapping runs a stream.
        on_one_stream = has_graphs or spec.stream is not None
        self._compute = ComputeStream(self.device, self.stream) if on_one_stream else None
        wanted = provider_options(knobs, spec.device, self.stream.handle if on_one_stream else None)
        # It reshapes a host's size on the GPU, and no CUDA graph can hold that copy.
        skipped = ["GatherToSliceFusion"] * has_graphs
        self._session = sessions.create_session(spec, options, (PROVIDER, wanted), skipped)
        self._check_provider(wanted)
        if knobs["cpu_nodes"] == "off":
            self._check_placement()
        self._binding = self._session.io_binding()
        self._uncaptured = run_options()
        self._output_names = [output.name for output in spec.signature.outputs]
        self._has_bulky_outputs = False

    def another(self) -> "CudaSession":
        with GPU_WORK.alone():
            if self._compute and self.stream is self._compute.stream:
                self.device.activate()
                self.stream = cuda_api.Stream()  # its copies would hold up the others' runs
        return super().another()

    def _separate(self) -> None:
        super()._separate()
        self._binding = self._session.io_binding()

    def _check_provider(self, wanted: dict[str, str]) -> None:
        if self._session.get_providers()[0] != PROVIDER:
            raise Refused(
                "ONNX Runtime could not start its CUDA provider and fell back to the CPU. "
                "Install CUDA and cuDNN, as planforge's `ort-cu12` or `ort-cu13` extra does."
            )
        applied = self._session.get_provider_options()[PROVIDER]
        for key, value in wanted.items():
            if applied.get(key, value) != value:
                raise Refused(f"ONNX Runtime set {key} to {applied[key]}, not to {value}.")

    def _check_placement(self) -> None:
        strays = [
            f"{node.name} ({node.op_type})"
            for part in self._session.get_provider_graph_assignment_info()
            if part.ep_name != PROVIDER
            for node in part.get_nodes()
            if node.op_type not in _SHAPE_OPS
        ]
        if strays:
            raise Refused(
                f"ONNX Runtime has no CUDA kernel for {', '.join(strays[:8])} and would use the "
                "CPU. Replace the node, or accept that with backend.options.cpu_nodes=on."
            )

    def _run(self, profile: int, feed: Arrays) -> Arrays:
        is_small = all(isinstance(a, np.ndarray) and a.nbytes < BULKY_BYTES for a in feed.values())
        if self._compute or self._has_bulky_outputs or not is_small:
            return super()._run(profile, feed)
        with GPU_WORK, sessions.refusals():  # its own copies cost less than ours and a binding
            outputs = self._session.run(self._output_names, feed, self._uncaptured)
        self._has_bulky_outputs = any(array.nbytes >= BULKY_BYTES for array in outputs)
        return dict(zip(self._output_names, outputs, strict=True))

    def _bind(self, bind: Any, tensors: Tensors) -> None:
        for name, array in tensors.items():
            if isinstance(array, DeviceArray):
                bind(name, "cuda", self.spec.device, array.dtype.type, array.shape, array.pointer)

    def _execute(self, binding: Any, options: Any) -> None:
        with sessions.refusals():
            self._session.run_with_iobinding(binding, options)

    def _enqueue(self, profile: int, feed: Tensors) -> dict[str, DeviceArray]:
        if (compute := self._compute) is None:
            self.stream.wait()  # its own streams do not know of our uploads
            return self._run_bound(feed)

        def run() -> dict[str, DeviceArray]:
            """Its outputs lie where another session's graph may keep its scratch."""
            outputs = {}
            for name, array in self._run_bound(feed).items():
                outputs[name] = self._outputs.get(name, array.shape, array.dtype)
                compute.stream.copy(array, outputs[name])
            self._binding.clear_binding_outputs()
            return outputs

        return compute.call(run, self.stream)

    def _run_bound(self, feed: Tensors) -> dict[str, DeviceArray]:
        binding, declared = self._binding, self.spec.signature.outputs
        self._bind(binding.bind_input, feed)
        for name, array in feed.items():
            if isinstance(array, np.ndarray):
                binding.bind_cpu_input(name, array)
        binding.clear_binding_outputs()
        for spec in declared:
            binding.bind_output(spec.name, "cuda", self.spec.device)
        self._execute(binding, self._uncaptured)
        return {
            spec.name: DeviceArray(
                value.data_ptr(), tuple(value.shape()), np.dtype(spec.dtype), value
            )
            for spec, value in zip(declared, binding.get_outputs(), strict=True)
        }

    def _capture(self, profile: int, inputs: dict[str, DeviceArray]) -> Replay:
        buffers = cuda_api.Buffers()
        shaped = self._enqueue(profile, inputs)
        outputs = {name: buffers.get(name, a.shape, a.dtype) for name, a in shaped.items()}
        binding = self._session.io_binding()
        self._bind(binding.bind_input, inputs)
        self._bind(binding.bind_output, outputs)
        assert self._compute
        launch = self._compute.graph(lambda options: self._execute(binding, options))
        return Replay(inputs, outputs, lambda: launch(self.stream))

    def layers(self, feed: Arrays) -> list[Layer]:
        return sessions.layers(self._session, lambda: self.run(feed))

    def _close(self) -> None:
        super()._close()
        self._binding = self._session = self._compute = None


class OrtCuda(sessions.OrtBackend):
    def __init__(self) -> None:
        if PROVIDER not in ort.get_available_providers():
            raise Unavailable(
                "this ONNX Runtime has no CUDA provider. Replace onnxruntime by onnxruntime-gpu."
            )

    def _preload(self) -> None:
        """Finds CUDA and cuDNN in NVIDIA's wheels. What is missing shows when a session starts."""
        with contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()

    def platform(self, device: int) -> Platform:
        gpu = cuda_api.Device(device)
        self._preload()
        return gpu_platform("ort_cuda", gpu, {"runtime": ort.__version__, **toolkit_versions()})

    def describe(self, device: int) -> BackendInfo:
        dialect = ORT_CUDA.dialect
        if cuda_api.Device(device).compute_capability < (8, 0):
            dialect = replace(dialect, precisions=("fp32", "fp16"), on_request=())
        return BackendInfo(self.platform(device), dialect, CUDA_KNOBS)

    def load(self, spec: EngineSpec) -> Session:
        self._preload()
        with GPU_WORK:
            return CudaSession(spec)


def create(name: str) -> Backend:
    return OrtCuda()

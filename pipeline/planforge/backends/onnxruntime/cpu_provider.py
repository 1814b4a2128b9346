"""ONNX Runtime on the CPU."""

import onnxruntime as ort

from planforge.backends.hardware import cpu_name
from planforge.backends.onnxruntime import sessions
from planforge.backends.onnxruntime.providers import ORT_CPU
from planforge.backends.onnxruntime.session_knobs import CPU_KNOBS, flag
from planforge.backends.protocol import (
    Backend,
    BackendInfo,
    EngineSpec,
    Layer,
    Platform,
    Session,
)
from planforge.io.frames import Arrays
from planforge.routes.knob import with_defaults


class CpuSession(Session):
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        knobs = with_defaults(CPU_KNOBS, spec.knobs)
        options = sessions.session_options(spec, knobs)
        if knobs["threads"] != "auto":
            options.intra_op_num_threads = int(knobs["threads"])
        if knobs["parallel_nodes"] == "on":
            options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
            self.fork_problem = (
                "this process was forked, and lacks the threads that parallel_nodes=on needs. "
                "Load the release again here."
            )
        options.enable_cpu_mem_arena = knobs["memory_arena"] == "on"
        entry = options.add_session_config_entry
        entry("session.intra_op.allow_spinning", flag(knobs["spinning"]))
        entry("session.set_denormal_as_zero", flag(knobs["flush_denormals"]))
        entry("session.disable_prepacking", "1" if knobs["prepacking"] == "off" else "0")
        if knobs["dynamic_blocks"] == "on":
            entry("session.dynamic_block_base", "4")
        skipped = ["SkipLayerNormFusion"] * (knobs["skip_layer_norm_fusion"] == "off")
        self._session = sessions.create_session(
            spec, options, ("CPUExecutionProvider", {}), skipped
        )
        self._outputs = [output.name for output in spec.signature.outputs]

    def _run(self, profile: int, feed: Arrays) -> Arrays:
        with sessions.refusals():
            return dict(zip(self._outputs, self._session.run(self._outputs, feed), strict=True))

    def layers(self, feed: Arrays) -> list[Layer]:
        return sessions.layers(self._session, lambda: self.run(feed))

    def _separate(self) -> None:
        """One of ONNX Runtime's sessions takes calls from any number of threads."""

    def _close(self) -> None:
        self._session = None


class OrtCpu(sessions.OrtBackend):
    def platform(self, device: int) -> Platform:
        return Platform("ort_cpu", {"runtime": ort.__version__}, cpu_name())

    def describe(self, device: int) -> BackendInfo:
        return BackendInfo(self.platform(device), ORT_CPU.dialect, CPU_KNOBS)

    def load(self, spec: EngineSpec) -> Session:
        return CpuSession(spec)


def create(name: str) -> Backend:
    return OrtCpu()

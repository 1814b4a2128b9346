"""ONNX Runtime on the CPU."""

import onnxruntime as ort

from planforge.backends.hardware import cpu_name
from planforge.backends.onnxruntime import sessions
from planforge.backends.protocol import (
    Backend,
    BackendInfo,
    Dialect,
    EngineSpec,
    Layer,
    Platform,
    Session,
)
from planforge.io.frames import Arrays
from planforge.routes.knob import ON_OFF, Knob, with_defaults

KNOBS = (
    *sessions.SESSION_KNOBS,
    Knob("threads", "builder", "auto", (), "Threads within a node. `auto` is one for each core."),
    Knob("parallel_nodes", "builder", "off", ON_OFF, "Run independent nodes at the same time."),
    Knob("spinning", "builder", "on", ON_OFF, "Idle threads spin instead of sleeping."),
    Knob("dynamic_blocks", "builder", "off", ON_OFF, "Hand out loop work in shrinking blocks."),
    Knob("flush_denormals", "builder", "off", ON_OFF, "Treat denormal numbers as zero."),
    Knob("prepacking", "builder", "on", ON_OFF, "Repack weights for the kernels at load."),
    Knob(
        "skip_layer_norm_fusion",
        "builder",
        "on",
        ON_OFF,
        "Fuse a residual into the layer norm after it. That kernel can be slower than the two.",
        needs=("layer_norm",),
    ),
    Knob("memory_arena", "builder", "on", ON_OFF, "Keep freed memory for the next run."),
)


class CpuSession(Session):
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        knobs = with_defaults(KNOBS, spec.knobs)
        options = sessions.session_options(spec, knobs)
        if knobs["threads"] != "auto":
            options.intra_op_num_threads = int(knobs["threads"])
        if knobs["parallel_nodes"] == "on":
            options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
        options.enable_cpu_mem_arena = knobs["memory_arena"] == "on"
        entry = options.add_session_config_entry
        entry("session.intra_op.allow_spinning", sessions.flag(knobs["spinning"]))
        entry("session.set_denormal_as_zero", sessions.flag(knobs["flush_denormals"]))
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

    def close(self) -> None:
        self._session = None


class OrtCpu(sessions.OrtBackend):
    def platform(self, device: int) -> Platform:
        return Platform("ort_cpu", {"runtime": ort.__version__}, cpu_name())

    def describe(self, device: int) -> BackendInfo:
        # FP16 only halves the file here: the kernels compute in FP32.
        dialect = Dialect(sessions.MAX_OPSET, ("fp32", "int8", "int4"), ("fp16",), "unsigned")
        return BackendInfo(self.platform(device), dialect, KNOBS)

    def load(self, spec: EngineSpec) -> Session:
        return CpuSession(spec)


def create(name: str) -> Backend:
    return OrtCpu()

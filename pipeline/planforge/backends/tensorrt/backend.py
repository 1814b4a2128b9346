"""The `tensorrt` and `tensorrt_rtx` backends: one code path for both libraries."""

from dataclasses import replace
from typing import Any

from planforge.backends.cuda import cuda_api
from planforge.backends.cuda.capture_lock import GPU_WORK
from planforge.backends.cuda.gpu_session import gpu_platform
from planforge.backends.hardware import toolkit_versions
from planforge.backends.protocol import (
    Backend,
    BackendInfo,
    BuildRequest,
    EngineSpec,
    Platform,
    Session,
    Unavailable,
)
from planforge.backends.tensorrt import builder, compat, parsing, refit, trtexec_command
from planforge.backends.tensorrt.builder_knobs import live_knobs
from planforge.backends.tensorrt.editions import TENSORRT
from planforge.backends.tensorrt.library import open_library
from planforge.backends.tensorrt.plan_session import PlanSession
from planforge.routes.trtexec import read_knobs


class TensorRt:
    def __init__(self, name: str) -> None:
        self._library = open_library(name)
        self._builder: Any = None

    def _gpu(self, device: int) -> cuda_api.Device | None:
        """TensorRT-RTX builds ahead of time, so it alone can do without one."""
        try:
            return cuda_api.Device(device)
        except Unavailable:
            if self._library.is_rtx:
                return None
            raise

    def platform(self, device: int) -> Platform:
        name, gpu = self._library.name, self._gpu(device)
        versions = {"runtime": self._library.trt.__version__, **toolkit_versions()}
        return gpu_platform(name, gpu, versions) if gpu else Platform(name, versions, "no GPU")

    def describe(self, device: int) -> BackendInfo:
        gpu = self._gpu(device)
        # Without a GPU, TensorRT-RTX can build for any that it supports.
        precisions = compat.precisions(self._library.trt, gpu.compute_capability if gpu else (8, 9))
        dialect = replace(
            TENSORRT.dialect,
            max_opset=compat.max_opset(self._library.trt),
            precisions=precisions,
            native_attention=compat.has_attention(self._library.trt),
            refits_transposed=compat.refits_transposed(self._library.trt),
        )
        knobs = live_knobs(self._library)
        if hasattr(self._library.trt.IBuilderConfig, "all_build_routes"):
            config = self._open_builder(device).create_builder_config()
            knobs += read_knobs(config.all_build_routes)
        return BackendInfo(self.platform(device), dialect, knobs)

    def _open_builder(self, device: int) -> Any:
        """Kept between builds: creating one loads gigabytes of kernels."""
        if gpu := self._gpu(device):
            gpu.activate()
        if self._builder is None:
            with self._library.refusing("could not start its builder"):
                self._builder = self._library.trt.Builder(self._library.logger)
        return self._builder

    def warm_up(self, device: int) -> None:
        self._open_builder(device)

    def parse(self, request: BuildRequest) -> None:
        parsing.parse(self._library, self._open_builder(request.engine.device), request)

    def build(self, request: BuildRequest) -> None:
        if request.refit:  # it needs no builder, which is slow to start
            cuda_api.Device(request.engine.device).activate()
            refit.refit_plan(self._library, request)
        else:
            builder.build(self._library, self._open_builder(request.engine.device), request)

    def command(self, request: BuildRequest) -> str | None:
        return trtexec_command.command(self._library, request)

    def load(self, spec: EngineSpec) -> Session:
        with GPU_WORK:
            return PlanSession(self._library, spec)


def create(name: str) -> Backend:
    return TensorRt(name)

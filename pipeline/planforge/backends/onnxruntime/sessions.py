"""Creating an ONNX Runtime session from knobs, for either provider."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as native

from planforge.backends.protocol import ONNX_FILE, Backend, BuildRequest, EngineSpec, Layer, Refused
from planforge.io import folders

_LEVELS = {
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
}
# ONNX Runtime's exceptions share no base class.
_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(
        kind
        for kind in vars(native).values()
        if isinstance(kind, type) and issubclass(kind, Exception)
    ),
)


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except _ERRORS as error:
        raise Refused(f"ONNX Runtime: {error}") from None


def session_options(spec: EngineSpec, knobs: Mapping[str, str]) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = _LEVELS[knobs["graph_optimization"]]
    options.enable_mem_pattern = knobs["memory_pattern"] == "on"
    if spec.knobs.get("gelu_approximation") == "on":  # earlier releases left that to the runtime
        options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    if spec.profile_to:
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(spec.profile_to) / "profile")
    with refusals():
        for library in spec.plugins:
            options.register_custom_ops_library(library)
    return options


def create_session(
    spec: EngineSpec,
    options: Any,
    provider: tuple[str, dict[str, str]],
    skipped_optimizers: Sequence[str] = (),
) -> Any:
    path = str(Path(spec.folder) / ONNX_FILE)
    with refusals():
        return ort.InferenceSession(
            path,
            options,
            providers=[provider],
            enable_fallback=False,
            disabled_optimizers=skipped_optimizers,
        )


class OrtBackend(Backend):
    """The engine is the graph itself: ONNX Runtime compiles it at each load."""

    def warm_up(self, device: int) -> None:
        self.platform(device)

    def parse(self, request: BuildRequest) -> None:
        self.load(replace(request.engine, folder=request.graph)).close()

    def build(self, request: BuildRequest) -> None:
        folders.link_files(Path(request.graph), Path(request.engine.folder))

    def command(self, request: BuildRequest) -> str | None:
        return None


def layers(session: Any, run: Callable[[], object]) -> list[Layer]:
    """Each node's least time on the host. For CUDA, that is the time to launch its kernel."""
    for _ in range(3):
        run()
    least: dict[tuple[str, str], float] = {}
    try:
        events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
    except ValueError:
        raise Refused("ONNX Runtime's profile is not JSON. It does not escape names.") from None
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            key = (event["name"].removesuffix("_kernel_time"), event["args"]["op_name"])
            least[key] = min(least.get(key, math.inf), event["dur"] / 1000)
    return [Layer(*key, ms) for key, ms in least.items()]

from dataclasses import dataclass, field
from typing import Literal

from planforge.routes.knob import Written


@dataclass(frozen=True)
class RequirementSettings:
    compute_capability: str | float | None = None
    """The GPU's, such as 8.9."""
    version: str | None = None
    """The runtime's, exactly as `planforge doctor` shows it."""


@dataclass(frozen=True)
class BackendSettings:
    name: Literal["auto", "tensorrt", "tensorrt_rtx", "ort_cuda", "ort_cpu"] = "auto"
    """`auto` takes the first of the others that builds and runs a tiny graph."""
    python: str | None = None
    """The interpreter that has the runtime, if it is not the one that runs planforge."""
    device: int = 0
    """The CUDA device index."""
    plugins: list[str] = field(default_factory=list)
    """Shared libraries with TensorRT plugins or ONNX Runtime custom ops."""
    options: dict[str, Written] = field(default_factory=dict)
    """Knob values that hold for every route, the default route included."""
    requires: RequirementSettings = field(default_factory=RequirementSettings)
    """On a machine that differs, this target stops before any build."""

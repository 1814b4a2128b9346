"""TensorRT and TensorRT-RTX, declared."""

from collections.abc import Mapping
from dataclasses import replace

from planforge.backends.declaration import Declaration
from planforge.backends.protocol import PLAN_FILE, Dialect, Platform
from planforge.backends.tensorrt import builder_knobs, triton_plan
from planforge.errors import PlanforgeError


def _check_compatible(built: Platform, knobs: Mapping[str, str], here: Platform) -> None:
    # NVIDIA supports the next major version only, and 9 was never a general release.
    in_reach = here.version[0] <= max(built.version[0] + 1, 10)
    is_later = knobs.get("version_compatible") == "on" and in_reach and here.version > built.version
    if built.name == "tensorrt_rtx":
        gpu_fits = bool(here.compute_capability)  # its runtime checks the plan's list of targets
    elif knobs.get("hardware_compatibility") == "ampere_plus":
        gpu_fits = float(here.compute_capability or 0) >= 8
    else:
        gpu_fits = here.compute_capability == built.compute_capability
    if not (gpu_fits and (is_later or here.version == built.version)):
        product = "TensorRT-RTX" if built.name == "tensorrt_rtx" else "TensorRT"
        raise PlanforgeError(
            f"built for {product} {built.versions['runtime']} on compute capability "
            f"{built.compute_capability}, this is {here.versions['runtime']} on "
            f"{here.compute_capability or 'no GPU'}. Build the release again on this platform."
        )


def _narrowed_types(platform: Platform) -> dict[str, str]:
    """The parser narrows what TensorRT lacks: FP64 always, and INT64 before version 10."""
    lacks_int64 = platform.name == "tensorrt" and platform.version < (10,)
    return {"float64": "float32"} | ({"int64": "int32"} if lacks_int64 else {})


TENSORRT = Declaration(
    "tensorrt",
    "planforge.backends.tensorrt.backend",
    "Install planforge's `tensorrt-cu12` or `tensorrt-cu13` extra, as your CUDA version is, or "
    "use a Python that has TensorRT. A project names that in backend.python.",
    Dialect(
        23,
        ("fp32", "tf32", "fp16", "int8", "bf16", "fp8", "int4"),
        compiles=True,
        on_gpu=True,
        native_attention=True,
    ),
    builder_knobs.KNOBS,
    _check_compatible,
    triton_plan.settings,
    PLAN_FILE,
    _narrowed_types,
)
TENSORRT_RTX = replace(
    TENSORRT,
    name="tensorrt_rtx",
    install="Install planforge's `rtx-cu12` or `rtx-cu13` extra, as your CUDA version is.",
    knobs=builder_knobs.RTX_KNOBS,
    triton=None,
    has_nms=False,
)

"""ONNX Runtime's two backends, declared."""

import warnings
from collections.abc import Mapping

from planforge.backends.declaration import Declaration
from planforge.backends.onnxruntime import session_knobs, triton_session
from planforge.backends.protocol import Dialect, Platform


def _check_compatible(built: Platform, knobs: Mapping[str, str], here: Platform) -> None:
    # A graph is not tied to a version, and the runtime refuses what it lacks. Refusing here
    # would shut out Python 3.10, whose last ONNX Runtime is older than any that builds.
    if here.version[:2] < built.version[:2]:
        warnings.warn(
            f"this release was validated on ONNX Runtime {built.versions['runtime']}, and this "
            f"is the older {here.versions['runtime']}. Check it with `planforge verify --run`.",
            stacklevel=4,
        )


ORT_CUDA = Declaration(
    "ort_cuda",
    "planforge.backends.onnxruntime.cuda_provider",
    "Install planforge's `ort-cu12` or `ort-cu13` extra, as your CUDA version is.",
    # It does not fuse Q/DQ into integer kernels, so it has no INT8. Common ops lack BF16 kernels.
    Dialect(23, ("fp32", "tf32", "fp16"), ("int4",), on_gpu=True, domains=("com.microsoft",)),
    session_knobs.CUDA_KNOBS,
    _check_compatible,
    triton_session.settings,
)
ORT_CPU = Declaration(
    "ort_cpu",
    "planforge.backends.onnxruntime.cpu_provider",
    "Install onnxruntime.",
    # FP16 only halves the file here: the kernels compute in FP32.
    Dialect(23, ("fp32", "int8", "int4"), ("fp16",), "unsigned", domains=("com.microsoft",)),
    session_knobs.CPU_KNOBS,
    _check_compatible,
    triton_session.settings,
)

"""Backends by name. A runtime is imported only when its backend is opened."""

import importlib
from typing import cast

from planforge.backends.protocol import Backend, Unavailable

# In the order that `backend=auto` tries them.
MODULES = {
    "tensorrt": "planforge.backends.tensorrt.backend",
    "tensorrt_rtx": "planforge.backends.tensorrt.backend",
    "ort_cuda": "planforge.backends.onnxruntime.cuda_provider",
    "ort_cpu": "planforge.backends.onnxruntime.cpu_provider",
}
_INSTALL = {
    "tensorrt": "Install planforge's `tensorrt` extra, or set backend.python to a Python with it.",
    "tensorrt_rtx": "Install planforge's `rtx` extra.",
    "ort_cuda": "Install onnxruntime-gpu and planforge's `cuda` extra.",
    "ort_cpu": "Install onnxruntime.",
}


def open_backend(name: str) -> Backend:
    try:
        return cast(Backend, importlib.import_module(MODULES[name]).create(name))
    except (ImportError, OSError) as error:
        raise Unavailable(f"{name} cannot be imported: {error}. {_INSTALL[name]}") from None

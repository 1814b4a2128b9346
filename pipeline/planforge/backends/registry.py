"""Backends by name. A runtime is imported only when its backend is opened."""

import importlib
from typing import cast

from planforge.backends.declaration import Declaration
from planforge.backends.onnxruntime.providers import ORT_CPU, ORT_CUDA
from planforge.backends.protocol import Backend, Unavailable
from planforge.backends.tensorrt.editions import TENSORRT, TENSORRT_RTX
from planforge.errors import PlanforgeError

# In the order that `backend=auto` tries them.
BACKENDS = {one.name: one for one in (TENSORRT, TENSORRT_RTX, ORT_CUDA, ORT_CPU)}
# The distributions that `local_tools` may come from. Their versions go into fingerprints.
LOCAL_TOOLS = ("onnxruntime", "onnxruntime-gpu")


def declared(name: str) -> Declaration:
    if name not in BACKENDS:
        raise PlanforgeError(f"backend {name!r} is unknown. Upgrade planforge.")
    return BACKENDS[name]


def open_backend(name: str) -> Backend:
    backend = declared(name)
    try:
        return cast(Backend, importlib.import_module(backend.module).create(name))
    except (ImportError, OSError) as error:
        raise Unavailable(f"{name} cannot be imported: {error}. {backend.install}") from None

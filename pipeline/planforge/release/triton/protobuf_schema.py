"""Triton's protobuf schema, from its client package."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

from planforge.errors import PlanforgeError


@functools.cache
def model_config() -> Any:
    """Loaded by its path, because the package around it needs gRPC, which the schema does not."""
    package = importlib.util.find_spec("tritonclient")
    if package is None or not package.submodule_search_locations:
        raise PlanforgeError("this needs Triton's schema. Install the tritonclient package.")
    path = Path(package.submodule_search_locations[0], "grpc", "model_config_pb2.py")
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

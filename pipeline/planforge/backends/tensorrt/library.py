"""One imported TensorRT library, and the errors that it logs."""

import ctypes
import importlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from planforge.backends.protocol import EngineSpec, Refused

NUMPY_TYPES = {"FLOAT": "float32", "HALF": "float16"} | {
    name: name.lower() for name in ("INT8", "UINT8", "INT32", "INT64", "BOOL")
}


class Library:
    def __init__(self, name: str) -> None:
        self.name = name
        self.is_rtx = name == "tensorrt_rtx"
        self.trt: Any = importlib.import_module(name)
        self.errors: list[str] = []
        self.logger = self._make_logger()

    def _make_logger(self) -> Any:
        trt, errors = self.trt, self.errors

        class Logger(trt.ILogger):  # type: ignore[misc,name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.ERROR):
                    errors.append(message.strip())
                if int(severity) <= int(trt.ILogger.WARNING):
                    print(f"TensorRT: {message}", file=sys.stderr)

        return Logger()

    def refusal(self, what: str) -> Refused:
        """TensorRT signals failure by return value; the reason is only in its log."""
        reasons = list(dict.fromkeys(self.errors))
        self.errors.clear()
        return Refused("\n".join([f"TensorRT {what}.", *reasons[:6]]))

    def deserialize(self, plan: Path, spec: EngineSpec) -> tuple[Any, Any]:
        """The runtime, which must outlive the engine, and the engine."""
        self.errors.clear()
        self.load_plugins(spec.plugins)
        runtime = self.trt.Runtime(self.logger)
        runtime.engine_host_code_allowed = spec.knobs.get("version_compatible") == "on"
        engine = runtime.deserialize_cuda_engine(plan.read_bytes())
        if engine is None:
            raise self.refusal("could not load the plan")
        return runtime, engine

    def load_plugins(self, paths: Iterable[str]) -> None:
        if hasattr(self.trt, "init_libnvinfer_plugins"):
            self.trt.init_libnvinfer_plugins(self.logger, "")
        for path in paths:
            try:
                library = ctypes.CDLL(os.path.abspath(path), ctypes.RTLD_GLOBAL)
            except OSError as error:
                raise Refused(f"the plugin library {path} cannot be loaded: {error}") from None
            # Most libraries register their plugins as they load. The newer kind lists them.
            if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
                self.trt.get_plugin_registry().load_library(os.path.abspath(path))

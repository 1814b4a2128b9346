"""One imported TensorRT library, and the errors that it logs."""

import contextlib
import ctypes
import importlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from planforge.backends.plugin_files import LISTING_FUNCTIONS
from planforge.backends.protocol import EngineSpec, Refused
from planforge.io import digests

NUMPY_TYPES = {"FLOAT": "float32", "HALF": "float16"} | {
    name: name.lower() for name in ("INT8", "UINT8", "INT32", "INT64", "BOOL")
}
# As ml_dtypes names them.
NUMPY_TYPES |= {"BF16": "bfloat16", "FP8": "float8_e4m3fn", "INT4": "int4", "FP4": "float4_e2m1fn"}


class Library:
    def __init__(self, name: str) -> None:
        self.name = name
        self.is_rtx = name == "tensorrt_rtx"
        self.trt: Any = importlib.import_module(name)
        self.errors: list[str] = []
        self.logger = self._make_logger()
        self._plugins: set[str] = set()

    def _make_logger(self) -> Any:
        trt, errors = self.trt, self.errors

        class Logger(trt.ILogger):  # type: ignore[misc,name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.ERROR):
                    errors.append(message.strip())
                if int(severity) <= int(trt.ILogger.WARNING):
                    print(f"TensorRT: {message}", file=sys.stderr)

        return Logger()

    def refusal(self, what: str, *known: str) -> Refused:
        """TensorRT signals failure by return value; the reason is only in its log."""
        reasons = list(dict.fromkeys([*known, *self.errors]))
        self.errors.clear()
        return Refused("\n".join([f"TensorRT {what}.", *reasons[:6]]))

    @contextlib.contextmanager
    def refusing(self, what: str) -> Iterator[None]:
        """For the calls whose failure the bindings raise. A null object is a `TypeError`."""
        try:
            yield
        except (RuntimeError, TypeError) as error:
            if isinstance(error, TypeError) and "nullptr" not in str(error):
                raise
            raise self.refusal(what) from None

    def deserialize(self, plan: Path, spec: EngineSpec) -> tuple[Any, Any]:
        """The runtime, which must outlive the engine, and the engine."""
        self.errors.clear()
        self.load_plugins(spec.plugins)
        with self.refusing("could not start its runtime"):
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
                # By content: each release has its own copy, and a plugin registers only once.
                if (content := digests.of_file(Path(path))) in self._plugins:
                    continue
                library = ctypes.CDLL(os.path.abspath(path), ctypes.RTLD_GLOBAL)
            except OSError as error:
                raise Refused(f"the plugin library {path} cannot be loaded: {error}") from None
            # Most libraries register their plugins as they load. The newer kind lists them.
            if any(hasattr(library, name) for name in LISTING_FUNCTIONS):
                self.trt.get_plugin_registry().load_library(os.path.abspath(path))
            self._plugins.add(content)


_OPENED: dict[str, Library] = {}


def open_library(name: str) -> Library:
    """One for the process: TensorRT keeps a bare pointer to the first logger that it is given."""
    return _OPENED.get(name) or _OPENED.setdefault(name, Library(name))

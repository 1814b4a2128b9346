"""Finding out whether a backend works here, by building and running a tiny graph."""

import os
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from planforge import digests, records
from planforge.backends import hardware
from planforge.backends.protocol import (
    ONNX_FILE,
    BackendInfo,
    BuildRequest,
    EngineSpec,
    Refused,
    Unavailable,
)
from planforge.backends.registry import MODULES
from planforge.backends.settings import BackendSettings
from planforge.backends.worker import Worker
from planforge.errors import PlanforgeError
from planforge.project.memory import Memory, stamp
from planforge.shapes.settings import resolve_profiles
from planforge.shapes.signature import Signature, TensorSpec

_ENVIRONMENT = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH", "PYTHONPATH")
_DEADLINE_SECONDS = 300


@dataclass(frozen=True)
class Probe:
    name: str
    info: BackendInfo | None = None
    problem: str = ""  # empty if the backend works


def probe(name: str, python: str | None, device: int) -> tuple[Probe, list[str] | None]:
    """Also returns the paths whose change would outdate the result; None if it may not be kept."""
    result = Probe(name)
    with Worker(name, python, _DEADLINE_SECONDS) as worker:
        try:
            worker.installation()
        except PlanforgeError as error:
            return replace(result, problem=str(error)), None
        try:
            result = replace(result, info=worker.describe(device))
            _build_and_run(worker, device)
            result = replace(result, info=worker.describe(device))  # its libraries are loaded now
        except Unavailable as error:
            result = replace(result, problem=str(error))
        except PlanforgeError as error:  # this may pass, as a full GPU does
            return replace(result, problem=str(error)), None
        return result, worker.installation()


def _build_and_run(worker: Worker, device: int) -> None:
    import onnx

    text = """<ir_version: 8, opset_import: ["": 17]>
        probe (float[1,1,2,2] x) => (float[1,1,2,2] y) <float[1,1,1,1] w = {2.0}> {
            doubled = Conv(x, w)
            y = Relu(doubled)
        }"""
    signature = Signature(*((TensorSpec(name, "float32", (1, 1, 2, 2)),) for name in "xy"))
    x = np.array([[[[1, -2], [3, -4]]]], np.float32)
    with tempfile.TemporaryDirectory() as graph, tempfile.TemporaryDirectory() as built:
        onnx.save(onnx.parser.parse_model(text), Path(graph) / ONNX_FILE)
        spec = EngineSpec(built, signature, resolve_profiles({}, signature), device=device)
        worker.build(BuildRequest(graph, spec))
        with worker.load(spec) as engine:
            if not np.array_equal(engine.run({"x": x})["y"], np.maximum(2 * x, 0)):
                raise Refused("it computed a tiny graph wrongly. Reinstall the runtime.")


class Prober:
    """Probes take seconds, so each is remembered until the machine or the installation changes."""

    def __init__(self, cache: Path | None, code: str) -> None:
        self._memory = Memory(cache / "backends.json" if cache else None)
        self._machine = [hardware.inventory(), [os.environ.get(v) for v in _ENVIRONMENT], code]
        self._this_run: dict[str, Probe] = {}

    def choose(self, settings: BackendSettings) -> Probe:
        """The named backend, working or not. For `auto`, the first that works."""
        for name in MODULES if settings.name == "auto" else [settings.name]:
            found = self._probe(name, settings)
            if not found.problem:
                break
        return found

    def _probe(self, name: str, settings: BackendSettings) -> Probe:
        python = shutil.which(settings.python) if settings.python else sys.executable
        key = digests.of_value([name, python, settings.device, self._machine])
        entry = self._memory.get(key)
        if entry and all(stamp(path) == old for path, old in entry["stamps"].items()):
            return records.parse(Probe, entry["probe"])
        if key not in self._this_run:
            self._this_run[key], paths = probe(name, settings.python, settings.device)
            if paths is not None and python:
                stamps = {path: stamp(path) for path in (*paths, python)}
                self._memory.put(key, {"probe": self._this_run[key], "stamps": stamps})
                self._memory.save()
        return self._this_run[key]

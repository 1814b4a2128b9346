"""Finding out whether a backend works here, by building and running a tiny graph."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from planforge import progress
from planforge.backends import hardware
from planforge.backends.protocol import BackendInfo, Unavailable
from planforge.backends.registry import BACKENDS
from planforge.backends.settings import BackendSettings
from planforge.errors import PlanforgeError
from planforge.io import digests, records
from planforge.project.fact_cache import FactCache, stamp
from planforge.workers import platform_diff, tiny_graph
from planforge.workers.client import Worker
from planforge.workers.remote import open_worker

_ENVIRONMENT = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH", "PYTHONPATH")
_DEADLINE_SECONDS = 300
_USUAL_SECONDS = 12  # for TensorRT, whose builder is slow to start. The others are seldom shown


@dataclass(frozen=True)
class Probe:
    name: str
    info: BackendInfo | None = None
    problem: str = ""  # empty if the backend works


def probe(
    name: str, python: str | None, device: int, prefix: Sequence[str] = ()
) -> tuple[Probe, list[str] | None]:
    """Also returns the paths whose change would outdate the result; None if it may not be kept."""
    result = Probe(name)
    with open_worker(name, python, _DEADLINE_SECONDS, prefix) as worker:
        try:
            worker.installation()
        except PlanforgeError as error:
            return replace(result, problem=str(error)), None
        try:
            result = replace(result, info=describe(worker, device))
            tiny_graph.build_and_run(worker, device)
            result = replace(result, info=describe(worker, device))  # its libraries are loaded now
        except Unavailable as error:
            result = replace(result, problem=str(error))
        except PlanforgeError as error:  # this may pass, as a full GPU does
            return replace(result, problem=str(error)), None
        return result, worker.installation()


def _shown(
    name: str, python: str | None, device: int, prefix: Sequence[str] = ()
) -> tuple[Probe, list[str] | None]:
    with progress.step(f"trying {name} on a tiny graph", seconds=_USUAL_SECONDS):
        return probe(name, python, device, prefix)


def describe(worker: Worker, device: int) -> BackendInfo:
    from planforge.rewrites import registry  # slow to import, and a remembered probe needs none

    info = worker.describe(device)
    return replace(info, knobs=(*registry.knobs(info.dialect), *info.knobs))


def has_gpu() -> bool:
    """Even one whose driver does not answer, which is when a user most needs to be told."""
    return hardware.driver_version() != "unknown" or os.path.exists("/dev/nvidiactl")


class Prober:
    """Probes take seconds, so each is remembered until the machine or the installation changes."""

    def __init__(self, cache: Path | None, code: str) -> None:
        self._facts = FactCache(cache / "backends.json" if cache else None)
        self._machine = [hardware.inventory(), [os.environ.get(v) for v in _ENVIRONMENT], code]
        self._this_run: dict[str, Probe] = {}
        self._said: set[str] = set()

    def choose(self, settings: BackendSettings) -> Probe:
        """The named backend, working or not. For `auto`, the first that works."""
        passed_over: list[Probe] = []
        for name in BACKENDS if settings.name == "auto" else [settings.name]:
            found = self._probe(name, settings, settings.devices[0])
            if not found.problem:
                if settings.prefix or has_gpu():
                    self._explain(passed_over)
                return replace(found, problem=self._odd_device(found, settings))
            passed_over.append(found)
        return found

    def _explain(self, passed_over: list[Probe]) -> None:
        for one in passed_over:
            if (line := f"backend=auto passed over {one.name}: {one.problem}") not in self._said:
                self._said.add(line)
                print(line, file=sys.stderr)

    def _odd_device(self, first: Probe, settings: BackendSettings) -> str:
        assert first.info
        for device in settings.devices[1:]:
            if not first.info.platform.compute_capability:
                return f"backend.device names several GPUs, but {first.name} uses none here."
            other = self._probe(first.name, settings, device)
            problem = other.problem
            if other.info and not problem:
                problem = platform_diff.difference(first.info.platform, other.info.platform)
            if problem:
                return f"GPU {device} of backend.device cannot share the search: {problem}"
        return ""

    def _probe(self, name: str, settings: BackendSettings, device: int) -> Probe:
        if prefix := settings.prefix:  # nothing on this machine shows when that one has changed
            key = digests.of_value([name, settings.python, device, prefix])
            if key not in self._this_run:
                self._this_run[key] = _shown(name, settings.python, device, prefix)[0]
            return self._this_run[key]
        python = shutil.which(settings.python) if settings.python else sys.executable
        key = digests.of_value([name, python, device, self._machine])
        entry = self._facts.get(key)
        if entry and all(stamp(path) == old for path, old in entry["stamps"].items()):
            return records.parse(Probe, entry["probe"])
        if key not in self._this_run:
            self._this_run[key], paths = _shown(name, settings.python, device)
            if paths is not None and python:
                stamps = {path: stamp(path) for path in (*paths, python)}
                self._facts.put(key, {"probe": self._this_run[key], "stamps": stamps})
                self._facts.save()
        return self._this_run[key]

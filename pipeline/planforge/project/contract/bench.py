"""Building a graph on one backend, and comparing what it computes with the CPU's answer."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from planforge.backends.local_tools import PlainSession
from planforge.backends.protocol import ONNX_FILE, BackendInfo, BuildRequest, EngineSpec
from planforge.errors import PlanforgeError
from planforge.graph import files, interface
from planforge.io.frames import Arrays
from planforge.losses import relative_error
from planforge.shapes.settings import DimRange, ProfileSettings, resolve_profiles
from planforge.workers.client import Worker

BATCHES = {"main": ProfileSettings(dims={"N": DimRange(1, 4, 8)})}
# FP32's allows for TF32.
TOLERANCES = {"fp32": 5e-3, "fp16": 5e-3, "bf16": 0.03, "int8": 0.06, "fp8": 0.15, "int4": 0.25}
_LEVEL = "optimization_level"


class Lacking(Exception):
    """The runtime does not have the feature, so nothing would use it."""


class Bench:
    def __init__(self, worker: Worker, info: BackendInfo, folder: Path, device: int = 0) -> None:
        self.worker, self.info, self.device = worker, info, device
        self._folders = (folder / str(number) for number in itertools.count())

    def new_folder(self) -> Path:
        (folder := next(self._folders)).mkdir()
        return folder

    def require(self, *names: str) -> None:
        known = {knob.name: knob.unavailable for knob in self.info.knobs}
        for name in names:
            if why := known.get(name, f"{self.info.platform.name} does not have this"):
                raise Lacking(why)

    def save(self, model: Any) -> Path:
        graph = self.new_folder()
        onnx.save(model, graph / ONNX_FILE)
        return graph

    def request(
        self,
        graph: Path,
        knobs: Mapping[str, str] | None = None,
        profiles: dict[str, ProfileSettings] = BATCHES,
    ) -> BuildRequest:
        model = files.load(graph)
        signature = interface.signature(model)
        resolved = resolve_profiles(profiles, signature)
        # At its usual level a builder times tactics for 15 s, however small the graph.
        known = {knob.name for knob in self.info.knobs if not knob.unavailable}
        quick = {_LEVEL: "0"} if _LEVEL in known else {}
        spec = EngineSpec("", signature, resolved, quick | dict(knobs or {}), self.device)
        return BuildRequest(str(graph), spec, tuple(str(node.name) for node in model.graph))

    def build(self, request: BuildRequest) -> EngineSpec:
        spec = replace(request.engine, folder=str(self.new_folder()))
        self.worker.build(replace(request, engine=spec))
        return spec

    def compare(
        self, spec: EngineSpec, graph: Path, feeds: Iterable[Arrays], precision: str = "fp32"
    ) -> None:
        """Raises unless the engine computes what `graph` does."""
        reference, limit = PlainSession(graph / ONNX_FILE), TOLERANCES[precision]
        with self.worker.load(spec) as engine:
            answers = [(engine.run(feed), reference.run(feed)) for feed in feeds]
        for actual, expected in answers:
            for name, wanted in expected.items():
                found = actual[name]
                if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
                    raise PlanforgeError(
                        f"{name} is {found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}."
                    )
                if (
                    not (error := relative_error(found.astype(float), wanted.astype(float)))
                    <= limit
                ):
                    raise PlanforgeError(
                        f"{name}{found.shape} is off by {error:.2%}, and may be by {limit:.1%}."
                    )

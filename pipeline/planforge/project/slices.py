"""The part of the config that each stage reads. DVC reruns a stage when its slice changes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from planforge.accuracy.settings import GateSettings
from planforge.backends.protocol import Dialect
from planforge.data.settings import DataSettings, ImageSettings
from planforge.errors import PlanforgeError
from planforge.io import records
from planforge.precision.settings import PrecisionSettings
from planforge.release.describing import Origin
from planforge.release.settings import ReleaseSettings
from planforge.sources.settings import ModelSettings
from planforge.tuning.settings import TuneSettings
from planforge.tuning.target import Host, Target

T = TypeVar("T")
Software = dict[str, str | None]


@dataclass(frozen=True)
class ExportSlice:
    model: ModelSettings
    image: ImageSettings | None  # only if its normalization is folded into the graph
    files: dict[str, str]
    software: Software


@dataclass(frozen=True)
class PrepareSlice:
    data: DataSettings
    files: dict[str, str]
    software: Software


@dataclass(frozen=True)
class CalibrateSlice:
    export: str
    precision: PrecisionSettings
    dialect: Dialect
    software: Software


@dataclass(frozen=True)
class TuneSlice:
    export: str
    target: Target
    tune: TuneSettings
    gate: GateSettings
    files: dict[str, str]  # those that measurements depend on
    earlier: dict[str, str]  # logs and winners to start from
    software: Software


@dataclass(frozen=True)
class ValidateSlice:
    export: str
    host: Host
    gate: GateSettings
    deadline_seconds: float
    files: dict[str, str]
    software: Software


@dataclass(frozen=True)
class SerializeSlice:
    release: ReleaseSettings
    origin: Origin
    export: str
    gate: GateSettings  # its task says how `predict` reads the outputs
    tokenizer: dict[str, str]  # the ids of its files, which the release copies


@dataclass(frozen=True)
class Unbuildable:
    """Stands in for the slices of a target whose backend does not work on this machine."""

    unbuildable: str


# The stages that may run a user's own code.
RUN_CODE: dict[str, type] = {
    "export": ExportSlice,
    "prepare": PrepareSlice,
    "tune": TuneSlice,
    "validate": ValidateSlice,
}


def read_slice(kind: type[T], path: Path) -> T:
    if not path.is_file():
        raise PlanforgeError(f"{path} is missing. Stages are run by `dvc repro`, after compose.")
    content = json.loads(path.read_bytes())
    if "unbuildable" in content:
        raise PlanforgeError(content["unbuildable"])
    return records.parse(kind, content)

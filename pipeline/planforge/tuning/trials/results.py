"""What the tune and validate stages hand on."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from planforge.backends.protocol import Platform
from planforge.errors import PlanforgeError
from planforge.io import records
from planforge.runtime.manifest import Comparison, Estimate, GateResult, Rejection, Serving
from planforge.search.strategy import Status
from planforge.shapes.packing import KNOB, Packing
from planforge.shapes.profile import Profile
from planforge.shapes.signature import Signature

TRIAL_LOG_VERSION = 1
TrialStatus = Status | Literal["slow"]


@dataclass(frozen=True)
class Trial:
    """A line of `trials.jsonl`."""

    format_version: int
    index: int
    route: dict[str, str]
    status: TrialStatus
    latency_ms: float | None
    seconds: float
    build_seconds: float
    engine: str | None
    gates: tuple[GateResult, ...]
    message: str
    changes: dict[str, str] | None = None  # the part of `route` that is not at its default
    crowded: bool = False
    serving: Serving | None = None
    draft: bool = False


def write_trials(path: Path, trials: Iterable[Trial]) -> None:
    lines = (json.dumps(records.plain(trial)) + "\n" for trial in trials)
    records.write_atomically(path, "".join(lines).encode())


def read_trials(path: Path) -> list[Trial]:
    try:
        lines = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        if any(line["format_version"] > TRIAL_LOG_VERSION for line in lines):
            raise PlanforgeError(f"{path} is from a later version of planforge. Upgrade.")
        return [records.parse(Trial, line) for line in lines]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise PlanforgeError(f"{path} is not a trial log ({error!r}). Copy it again.") from None


@dataclass(frozen=True)
class EngineFiles:
    folder: str  # within the finalists' folder
    sha256: str


@dataclass(frozen=True)
class Finalist:
    folder: str  # within the finalists' folder
    sha256: str
    extras: str  # likewise; its files go into the release too
    route: dict[str, str]
    changes: dict[str, str]  # the part of `route` that is not at its default
    latency_ms: float
    speedup: Estimate | None
    precision_share: dict[str, float]
    kept_high: dict[str, str]
    command: str | None  # how the runtime's own tool builds it
    plain: Comparison | None = None
    crowded: bool = False
    equal_noise: EngineFiles | None = None  # what the gates judge in place of a random engine
    workarounds: dict[str, str] = field(default_factory=dict)
    serving: Serving | None = None


@dataclass(frozen=True)
class Shortlist:
    """The finalists, best first."""

    platform: Platform
    options: dict[str, str]
    plugins: tuple[str, ...]  # within the finalists' folder
    signature: Signature
    profiles: tuple[Profile, ...]
    default_latency_ms: float | None
    objective: str
    samples_per_call: float
    finalists: tuple[Finalist, ...]
    provenance: dict[str, Any]
    spent_budget: str | None = None  # the key of the budget that cut the search short
    notes: tuple[str, ...] = ()  # for the user, at the end
    packing: Packing | None = None
    seconds_for_more: float | None = None  # the least budget that would have allowed one more step
    corner_shapes: dict[str, str] = field(default_factory=dict)  # of those that the search ran

    def packing_of(self, finalist: Finalist) -> Packing | None:
        return self.packing if (self.options | finalist.route).get(KNOB) == "on" else None


@dataclass(frozen=True)
class Verdict:
    winner: Finalist
    gates: tuple[GateResult, ...]
    rejected: tuple[Rejection, ...]
    random_data: bool
    provenance: dict[str, Any]
    corner_advice: str = ""  # on the first that was rejected
    first_gates: tuple[GateResult, ...] = ()  # its results, if it got that far

"""`manifest.json`: what a release holds and how it was made."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from planforge.backends.protocol import Platform
from planforge.errors import PlanforgeError
from planforge.io import records
from planforge.shapes.packing import Packing
from planforge.shapes.profile import Profile
from planforge.shapes.signature import TensorSpec

# A release has the lowest that describes it, so that just the loaders that would misread it refuse.
PACKED_FORMAT, NARROWED_FORMAT = 2, 3
FORMAT_VERSION = NARROWED_FORMAT
MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True)
class BackendRecord:
    name: str
    versions: dict[str, str]
    device: str
    compute_capability: str | None
    options: dict[str, str]  # knob values that were set for every route
    plugins: tuple[str, ...]  # paths in the release

    @property
    def platform(self) -> Platform:
        return Platform(self.name, self.versions, self.device, self.compute_capability)


@dataclass(frozen=True)
class Latency:
    default: float | None  # None if the default route did not run
    tuned: float


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    """The release against another route, timed side by side."""

    route: dict[str, str]  # its knobs that are not at their default
    latency_ms: float
    speedup: Estimate
    accurate: bool  # on the selection set


@dataclass(frozen=True)
class ServingPoint:
    """What an engine does when `streams` callers each send one batch after another."""

    batch: int
    streams: int
    samples_per_second: float
    p99_ms: float

    @property
    def where(self) -> tuple[int, int]:
        return self.batch, self.streams

    @property
    def place(self) -> str:
        return f"batch {self.batch} on {self.streams} stream{'s' * (self.streams > 1)}"


@dataclass(frozen=True)
class Serving(ServingPoint):
    """The point with the most samples a second within the limit."""

    inputs: str = "device"  # or host, if transfers were timed
    p99_limit_ms: float | None = None
    points: tuple[ServingPoint, ...] = ()  # all that were tried
    plain: ServingPoint | None = None  # the plain route's best. It may miss the limit
    plain_points: tuple[ServingPoint, ...] = ()

    def at(self, point: ServingPoint) -> "Serving":
        """With this as the point to serve at, and as the latest measurement of that place."""
        point = ServingPoint(*point.where, point.samples_per_second, point.p99_ms)
        points = {one.where: one for one in (*self.points, point)}
        return replace(self, **vars(point), points=tuple(points[key] for key in sorted(points)))


@dataclass(frozen=True)
class GateResult:
    check: str
    metric: str
    output: str
    on: str  # a sample set, or a corner of a profile
    value: float | None
    limit: float | None
    passed: bool
    samples: int
    note: str
    verdict: str  # failed; else passed for a loss, and proven or not refuted for a task
    interval: tuple[float, ...] | None  # one-sided 95% bounds on `value`
    reference: float | None  # FP32's score against the labels

    @property
    def title(self) -> str:
        return self.check if self.check == self.metric else f"{self.check} ({self.metric})"

    @property
    def miss(self) -> float:
        """How far past the limit, relative to it."""
        if self.value is None or self.limit is None:
            return math.inf
        return 0.0 if self.passed else abs(self.value - self.limit) / max(abs(self.limit), 1e-12)

    def __str__(self) -> str:
        if self.value is None:
            return f"output {self.output!r} on {self.on}: {self.note}"
        text = f"{self.title} of {self.output!r} on {self.on} is {self.value:.4g}"
        return f"{text}, the limit is {self.limit:.4g}" + (f" ({self.note})" if self.note else "")


@dataclass(frozen=True)
class Rejection:
    """A finalist that ranked above the released one but failed validation."""

    route: dict[str, str]
    reason: str


@dataclass(frozen=True)
class Manifest:
    format_version: int
    target: str
    backend: BackendRecord
    route: dict[str, str]
    latency_ms: Latency
    objective: str  # what `latency_ms` is: see the schema
    samples_per_second: float
    speedup: Estimate | None
    precision_share: dict[str, float]
    kept_high: dict[str, str]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...]
    gates: tuple[GateResult, ...]
    rejected_finalists: tuple[Rejection, ...]
    random_data: bool
    provenance: dict[str, Any]
    files: dict[str, str]
    metadata: dict[str, str] = field(default_factory=dict)
    changes: dict[str, str] = field(default_factory=dict)  # the part of `route` not at its default
    runtime_knobs: dict[str, str] = field(default_factory=dict)  # those applied at load
    engine_dtypes: dict[str, str] = field(default_factory=dict)  # may be narrower than declared
    plain: Comparison | None = None  # what one gets without a search
    next_steps: tuple[str, ...] = ()
    packing: Packing | None = None  # if the engine's file takes packed inputs
    workarounds: dict[str, str] = field(default_factory=dict)  # for ops that the runtime refused
    serving: Serving | None = None  # if it was tuned for samples_per_second

    @property
    def knobs(self) -> dict[str, str]:
        return self.backend.options | self.route

    @property
    def needs_loader(self) -> bool:
        """Whether the engine's file takes other inputs than the model's own."""
        return self.format_version > 1

    @property
    def has_independent_rows(self) -> bool:
        """Whether validation found that the rows of a batch do not affect each other."""
        return any(gate.check == "row_leak" for gate in self.gates) or self.packing is not None

    @property
    def may_share_ranges(self) -> bool:
        """In 0.1.0, which did not check rows, `activations=dynamic` gave a batch one scale."""
        return self.knobs.get("activations") == "dynamic" and not self.has_independent_rows

    @property
    def paddable_inputs(self) -> tuple[str, ...]:
        """Those that may get more zeros along their second axis, with no change of a result."""
        return self.packing.inputs if self.packing and self.packing.extendable else ()

    @property
    def engine_files(self) -> dict[str, str]:
        """With a graph's side file, or the graph that holds a stripped plan's weights."""
        return {name: sha for name, sha in self.files.items() if name.startswith("model.")}


def parse_manifest(content: bytes, path: Path) -> Manifest:
    try:
        data = json.loads(content)
        if data["format_version"] > FORMAT_VERSION:
            raise PlanforgeError(
                f"{path} has format version {data['format_version']}, and this planforge reads up "
                f"to {FORMAT_VERSION}. Upgrade planforge."
            )
        manifest = records.parse(Manifest, data)
        if not all(isinstance(name, str) for name in manifest.backend.plugins):
            raise TypeError("a plugin's path is not text")
        return manifest
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise PlanforgeError(f"{path} is damaged ({error!r}). Copy the release again.") from None

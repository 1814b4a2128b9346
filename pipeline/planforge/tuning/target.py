"""What is built, and for which runtime."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from planforge.backends.protocol import BackendInfo
from planforge.backends.settings import BackendSettings
from planforge.precision.search_axes import all_graph_knobs, graph_axes
from planforge.precision.sensitivity.ladder import Ladder
from planforge.precision.settings import PrecisionSettings
from planforge.routes.knob import Offer
from planforge.routes.route import Route
from planforge.routes.settings import SpaceSettings, resolve_space
from planforge.routes.space import Space
from planforge.shapes import narrowing, packing
from planforge.shapes.settings import ProfileSettings
from planforge.workers.client import Worker
from planforge.workers.remote import open_worker

_PLAIN = {"precision": "fp16", "cuda_graph": "on"}  # as `trtexec --fp16 --useCudaGraph` builds
NEEDS_LOADER = "that changes the engine's inputs, so it needs release.interface=loader"


@dataclass(frozen=True)
class Host:
    """The runtime that a target's engines are built and run on."""

    info: BackendInfo
    python: str | None
    device: int
    other_devices: tuple[int, ...] = ()  # they share a search with `device`
    command: tuple[str, ...] = ()

    @staticmethod
    def of(info: BackendInfo, settings: BackendSettings) -> "Host":
        first, *others = settings.devices
        return Host(info, settings.python, first, tuple(others), settings.prefix)

    @property
    def devices(self) -> tuple[int, ...]:
        return (self.device, *self.other_devices)

    def worker(self, deadline_seconds: float) -> Worker:
        return open_worker(self.info.platform.name, self.python, deadline_seconds, self.command)


@dataclass(frozen=True)
class Target:
    host: Host
    options: dict[str, str]
    plugins: tuple[str, ...]
    profiles: dict[str, ProfileSettings]
    precision: PrecisionSettings
    space: SpaceSettings
    interface: Literal["plain", "loader"] = "plain"
    doubted: tuple[str, ...] = ()  # see `Space.doubted`

    def without_packing(self, obstacle: str = "") -> "Target":
        """No ready-made space searches it. With an `obstacle`, asking for it is an error."""
        return self.with_knob(packing.KNOB, Offer(), obstacle)

    def with_knob(self, name: str, offer: Offer, obstacle: str = "") -> "Target":
        knobs = tuple(
            replace(k, offer=offer, unavailable=obstacle) if k.name == name else k
            for k in self.host.info.knobs
        )
        return replace(self, host=replace(self.host, info=replace(self.host.info, knobs=knobs)))

    @property
    def graph_options(self) -> dict[str, str]:
        rewrites = {knob.name for knob in self.host.info.knobs if knob.layer == "graph"}
        return {name: value for name, value in self.options.items() if name in rewrites}

    def resolve_space(
        self,
        traits: Collection[str] | None,
        ladders: Mapping[str, Ladder] | None = None,
        first_rungs: Mapping[str, int] | None = None,
        likeliest: str = "fp16",
    ) -> Space:
        allowed = self
        for name in (packing.KNOB, narrowing.KNOB) if self.interface == "plain" else ():
            allowed = allowed.with_knob(name, Offer(), NEEDS_LOADER)
        info = allowed.host.info
        entries = self.space.entries_for(info.platform.name)
        asked_for = [name for name, entry in entries.items() if entry is not None]
        axes = graph_axes(
            self.precision, info, self.options, traits, ladders, first_rungs, likeliest, asked_for
        )
        unused = all_graph_knobs(info.dialect)
        space = resolve_space(
            self.space, info.platform.name, info.knobs, self.options, axes, traits, unused
        )
        if "fp16" in info.dialect.precisions and self.precision.name not in ("fp32", "tf32"):
            space.plain = Route({n: v for n, v in _PLAIN.items() if n in space.axes})
        space.doubted = tuple(name for name in self.doubted if name in space.axes)
        return space


@dataclass(frozen=True)
class TargetFolder:
    """`build/<target>`."""

    path: Path

    @property
    def calibration(self) -> Path:
        return self.path / "calibration"

    @property
    def trials(self) -> Path:
        return self.path / "trials.jsonl"

    @property
    def finalists(self) -> Path:
        return self.path / "finalists"

    @property
    def shortlist(self) -> Path:
        return self.finalists / "shortlist.json"

    @property
    def verdict(self) -> Path:
        return self.path / "verdict.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class TimingSettings:
    seconds: float = 0.5
    """The least time for which a trial is timed."""
    warmup_seconds: float = 0.2
    """How long the engine runs before that."""
    batches: int = 48
    """The most batches to cycle through, if they differ in shape or in padding that is skipped."""


@dataclass(frozen=True)
class MixSettings:
    dims: dict[str, int]
    """Sizes by dimension name. Those left out are at the first profile's `opt`."""
    weight: float = 1
    """How often this shape occurs, relative to the others."""


@dataclass(frozen=True)
class ObjectiveSettings:
    metric: Literal["median", "p90", "p95", "p99", "throughput", "samples_per_second"] = "median"
    """A call's time, of which `throughput` is the mean, or the rate when [serving](serving.md)."""
    inputs: Literal["device", "host"] = "device"
    """With `host`, a timed call uploads its inputs from pinned memory and downloads its outputs."""
    mix: list[MixSettings] = field(default_factory=list)
    """Shapes to time. Without any: the samples' own shapes, at each profile's `opt` batch size."""

    @property
    def is_serving(self) -> bool:
        return self.metric == "samples_per_second"

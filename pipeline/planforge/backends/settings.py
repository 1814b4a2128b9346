import shlex
from dataclasses import dataclass, field
from typing import Literal

from planforge.backends.registry import BACKENDS
from planforge.errors import ConfigError
from planforge.routes.knob import Written


@dataclass(frozen=True)
class RequirementSettings:
    compute_capability: str | float | None = None
    """The GPU's, such as 8.9."""
    version: str | None = None
    """The runtime's, exactly as `planforge doctor` shows it."""


@dataclass(frozen=True)
class BackendSettings:
    name: Literal[("auto", *BACKENDS)] = "auto"  # type: ignore[valid-type]
    """`auto` takes the first of the others that builds and runs a tiny graph."""
    python: str | None = None
    """The interpreter that has the runtime, if it is not the one that runs planforge."""
    command: str | list[str] | None = None
    """What starts that interpreter on [another machine](scaling.md), such as `ssh jetson`."""
    device: int | list[int] = 0
    """The CUDA device index, or those of several GPUs of one kind that share the search."""
    plugins: list[str] = field(default_factory=list)
    """Shared libraries with TensorRT plugins or ONNX Runtime custom ops."""
    options: dict[str, Written] = field(default_factory=dict)
    """Knob values that hold for every route, the default route included."""
    requires: RequirementSettings = field(default_factory=RequirementSettings)
    """On a machine that differs, this target stops before any build."""

    @property
    def devices(self) -> tuple[int, ...]:
        named = tuple(self.device) if isinstance(self.device, list) else (self.device,)
        if not named or min(named) < 0 or len(set(named)) < len(named):
            problem, fix = (
                "it must name each GPU once.",
                "write an index from 0, or a list of them.",
            )
            raise ConfigError("backend.device", self.device, problem, fix)
        return named

    @property
    def prefix(self) -> tuple[str, ...]:
        """`command` as words. No shell reads it on this machine."""
        if not isinstance(self.command, str):
            return tuple(self.command or ())
        try:
            return tuple(shlex.split(self.command))
        except ValueError as error:
            fix = "close the quote, or write a list of words."
            raise ConfigError("backend.command", self.command, f"{error}.", fix) from None

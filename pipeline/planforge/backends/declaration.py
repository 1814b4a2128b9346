"""What is known of a backend without importing its runtime."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planforge.backends.protocol import ONNX_FILE, Dialect, Platform
from planforge.routes.knob import Knob
from planforge.shapes.profile import Profile


@dataclass(frozen=True)
class Served:
    """A release as Triton will hold it."""

    platform: Platform
    knobs: Mapping[str, str]
    profiles: Sequence[Profile]
    plugins: Sequence[Path]
    max_batch_size: int
    note: Callable[[str], None]


@dataclass(frozen=True)
class Declaration:
    name: str
    module: str  # its `create(name)` opens the backend
    install: str
    dialect: Dialect  # the installed runtime and the GPU may narrow this, and the knobs
    knobs: tuple[Knob, ...]
    # Raises if an engine that was built on one platform, with these knobs, cannot run on another.
    check_compatible: Callable[[Platform, Mapping[str, str], Platform], None]
    triton: Callable[[Served], dict[str, Any]] | None = None  # its part of config.pbtxt
    engine_file: str = ONNX_FILE
    narrowed_types: Callable[[Platform], dict[str, str]] = lambda platform: {}
    has_nms: bool = True  # it builds a graph with NonMaxSuppression

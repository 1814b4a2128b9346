"""Settings that were read from a model's files, on their way into `conf/`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Spell = Callable[[Path], str]  # a local path as the config has it


@dataclass
class Drafted:
    note: Callable[[str], None]
    model: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    checks: dict[str, dict[str, Any]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # further ones for the project, by name

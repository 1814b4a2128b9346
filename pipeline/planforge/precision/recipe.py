"""All that decides how a precision is written into a graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Recipe:
    precision: str = "fp32"
    knobs: Mapping[str, str] = field(default_factory=dict)  # the precision's own are read
    high: Mapping[str, str] = field(default_factory=dict)  # node -> why it is left out
    exactly: Mapping[str, str] | None = None  # node -> its precision, instead of deciding afresh

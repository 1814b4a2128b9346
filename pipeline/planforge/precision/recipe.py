"""All that decides how a precision is written into a graph."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

# An op that the runtime refused -> its remedy, a colon, and the runtime's reason.
Workarounds = Mapping[str, str]
IN_FP32, EXPANDED = "fp32", "expanded"


def ops_with(remedy: str, workarounds: Workarounds) -> set[str]:
    return {op for op, text in workarounds.items() if text.startswith(f"{remedy}:")}


@dataclass(frozen=True)
class Recipe:
    precision: str = "fp32"
    knobs: Mapping[str, str] = field(default_factory=dict)  # the precision's own are read
    high: Mapping[str, str] = field(default_factory=dict)  # node -> why it is left out
    exactly: Mapping[str, str] | None = None  # node -> its precision, instead of deciding afresh
    refused_low: Collection[str] = ()  # ops that the runtime takes only in FP32

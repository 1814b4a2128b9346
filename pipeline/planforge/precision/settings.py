from dataclasses import dataclass, field
from typing import Literal

GraphPrecision = Literal["fp32", "fp16", "bf16", "int8", "fp8", "int4"]


@dataclass(frozen=True)
class PrecisionSettings:
    name: Literal["auto", "fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int4"] = "auto"
    """`auto` searches every precision that the backend runs natively. A named one is binding."""
    pin: dict[GraphPrecision, list[str]] = field(default_factory=dict)
    """Precision to nodes: each a name, a pattern with `*`, or `op:` and an op type."""

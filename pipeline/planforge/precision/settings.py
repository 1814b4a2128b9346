from dataclasses import dataclass, field
from typing import Literal

from planforge.precision.registry import PRECISIONS


@dataclass(frozen=True)
class PrecisionSettings:
    name: Literal[("auto", "tf32", *PRECISIONS)] = "auto"  # type: ignore[valid-type]
    """`auto` searches every precision that the backend runs natively. A named one is binding."""
    pin: dict[Literal[tuple(PRECISIONS)], list[str]] = field(default_factory=dict)  # type: ignore
    """Precision to nodes: each a name, a pattern with `*`, or `op:` and an op type."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class PrecisionSettings:
    name: Literal["auto", "fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int4"] = "auto"
    """`auto` searches every precision that the backend runs natively. A named one is binding."""

"""The precisions. A writer is imported only when a graph is written."""

import importlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from planforge.backends.protocol import Dialect
from planforge.precision.quantization import int8_knobs
from planforge.routes.space import Axis

Traits = Collection[str] | None  # None before the model is known
Knobs = dict[str, str]


@dataclass(frozen=True)
class Precision:
    name: str
    help: str
    types: tuple[str, ...]  # as ONNX names them
    digits: int  # binary ones. The precision with the fewest is the lowest
    opset: int  # the first with all that it needs; 19 has Q/DQ on FP16
    drift_limit: float | None = None  # for the worst sample, where a task is the gate
    # Unless it is a plain float: the module with its `sites` and `quantize`.
    quantizer: str | None = None
    needs_scales: bool = False  # of activations, from calibration
    groups: int = 12  # of nodes whose error is measured. Each costs a session
    # Its own knobs, starting from the values that simulated best; and the values to simulate,
    # the likeliest first, each with the knobs that are given.
    axes: Callable[[Dialect, Traits, Mapping[str, str]], Iterable[Axis]] = lambda *_: ()
    recipes: Callable[[Dialect, Traits, Knobs], Iterable[Knobs]] = lambda _, __, given: [given]

    @property
    def is_half(self) -> bool:
        return self.quantizer is None and self.name != "fp32"

    @property
    def speed(self) -> int:
        """Precisions that rank alike are about as fast."""
        return 2 if self.quantizer else int(self.is_half)

    @property
    def writer(self) -> Any:
        return importlib.import_module(f"planforge.precision.quantization.{self.quantizer}")


_HALF = "casts and narrow weights"
_IN_SEARCH_ORDER = (
    Precision("fp32", "nothing", ("FLOAT",), 24, 11, 0.01),
    Precision("fp16", _HALF, ("FLOAT16",), 11, 17, 0.1),
    Precision(
        "int8",
        "Q/DQ on the inputs of weighted nodes, with per-channel weights",
        ("INT8", "UINT8"),
        digits=7,
        opset=19,
        quantizer="int8",
        needs_scales=True,
        groups=56,  # its errors are the most uneven
        axes=int8_knobs.axes,
        recipes=int8_knobs.recipes,
    ),
    Precision("fp8", "the same Q/DQ, in E4M3", ("FLOAT8E4M3FN",), 4, 19, None, "fp8", True),
    Precision("bf16", _HALF, ("BFLOAT16",), 8, 22, 0.5),
    Precision("int4", "weights in blocks of 128 or 64", ("INT4", "UINT4"), 3, 21, None, "int4"),
)
PRECISIONS = {one.name: one for one in _IN_SEARCH_ORDER}
FLOATS = tuple(one.name for one in _IN_SEARCH_ORDER if one.quantizer is None)


def lowest_precision(names: Collection[str]) -> str:
    used = (PRECISIONS[name] for name in ("fp32", *names) if name in PRECISIONS)
    return min(used, key=lambda one: one.digits).name

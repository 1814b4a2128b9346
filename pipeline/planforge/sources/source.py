"""A model as its source gives it."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from planforge.io.frames import Arrays


@dataclass(frozen=True)
class Source:
    model: ir.Model
    run: Callable[[Arrays], Arrays]  # the original, to check the export against
    origin: dict[str, str]
    sizes: tuple[dict[str, int], ...] = ()  # of the dynamic dimensions; the source must run at each

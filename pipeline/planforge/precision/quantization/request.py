"""What a quantized precision's writer is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from planforge.backends.protocol import Dialect
from planforge.graph.edit import Editor
from planforge.precision.calibration.statistics import Statistics
from planforge.precision.quantization.blocks import Block
from planforge.precision.quantization.sites import Site


@dataclass(frozen=True)
class Request:
    editor: Editor
    sites: Sequence[Site]
    statistics: Statistics
    knobs: Mapping[str, str]
    dialect: Dialect
    for_fp16: bool  # the scales must be numbers that FP16 holds
    blocks: Sequence[Block] = ()  # those that are quantized whole

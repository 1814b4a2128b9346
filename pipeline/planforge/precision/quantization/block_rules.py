"""Where quantizing whole blocks pays.

The sizes that fuse are NVIDIA's. The thresholds lie between shapes that were measured to win
(width 768 with 6,304 tokens in a call) and to lose (768 with 4,096, and 384 with 2,056).
"""

from collections.abc import Mapping, Sequence

from planforge.graph import queries
from planforge.precision.quantization.blocks import Block

_HEAD_WIDTHS = (16, 32, 64)
_LONGEST = 512  # tokens in a sequence
_NARROWEST = 640
_FEWEST_VALUES = 4e6  # tokens in a call, times the width


def _width(block: Block) -> int:
    return max((min(site.weights.shape) for site in block.sites), default=0)


def _share(blocks: Sequence[Block], work: Mapping[str, float]) -> float:
    nodes = (node for block in blocks for node in block.nodes)
    return sum(work.get(queries.name_of(node), 0) for node in nodes) / (sum(work.values()) or 1)


def _fuses(block: Block) -> bool:
    query, _, value = (list(operand.shape or ()) for operand in block.attention.operands)
    short = all(not isinstance(size, int) or size <= _LONGEST for size in (query[2], value[2]))
    return short and any(query[3] == width for width in _HEAD_WIDTHS)


def guess(blocks: Sequence[Block], work: Mapping[str, float]) -> str:
    """The value of the `blocks` knob that is likely to be the fastest."""
    if _share(blocks, work) < 0.5 and max(map(_width, blocks)) < _NARROWEST:
        return "none"  # as in a detector, whose convolutions are what gains
    return "whole" if all(map(_fuses, blocks)) else "weighted"


def obstacle(blocks: Sequence[Block], work: Mapping[str, float], longest: int) -> str:
    """Why whole blocks would be slower than FP16, if they would. `work` is that of one call."""
    if not blocks or _share(blocks, work) < 0.5:
        return "its attention has a form that does not fuse once quantized"
    if longest > _LONGEST or not all(map(_fuses, blocks)):
        return f"quantized attention fuses only with heads of 16, 32 or 64 and {_LONGEST} tokens"
    if (width := max(map(_width, blocks))) < _NARROWEST:
        return f"at a width of {width}, a quantized transformer is slower than one in FP16"
    tokens = max(work.get(s.name, 0) / s.weights.size for block in blocks for s in block.sites)
    if tokens * width < _FEWEST_VALUES:
        return f"at {tokens:.0f} tokens a call, a quantized transformer is slower than one in FP16"
    return ""

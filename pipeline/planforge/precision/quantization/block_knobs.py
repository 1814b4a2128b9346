"""How a transformer's blocks are quantized, in INT8 and FP8 alike."""

from collections.abc import Iterator, Mapping, Sequence

from planforge.routes.knob import ON_OFF, Knob
from planforge.routes.space import Axis

BLOCKS = Knob(
    "blocks",
    "graph",
    "weighted",
    ("weighted", "whole", "none"),
    "Quantize a transformer block's weighted products, all of it so that attention fuses, or none.",
    needs=("attention",),
)
RESIDUALS = Knob(
    "residuals",
    "graph",
    "off",
    ON_OFF,
    "Quantize what skips each branch of a whole block too.",
    needs=("attention",),
)


def axes(precisions: Sequence[str], best: Mapping[str, str], settled: bool) -> Iterator[Axis]:
    """`settled` says that the other values are known to lose on this runtime."""
    first, when = best.get(BLOCKS.name, BLOCKS.default), {"precision": tuple(precisions)}
    yield Axis(BLOCKS, BLOCKS.values, first, first, when, seldom_pays=settled)
    whole = when | {BLOCKS.name: ("whole",)}
    yield Axis(RESIDUALS, RESIDUALS.values, "off", "off", whole, seldom_pays=True)

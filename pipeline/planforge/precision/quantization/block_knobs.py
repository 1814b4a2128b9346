"""How a transformer's blocks are quantized, in INT8 and FP8 alike."""

from collections.abc import Collection, Iterator, Sequence

from planforge.backends.protocol import Dialect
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


def axes(
    precisions: Sequence[str], dialect: Dialect, traits: Collection[str] | None, first: str
) -> Iterator[Axis]:
    when = {"precision": tuple(precisions)}
    has_more = traits is None or "conv" in traits or first == "none"
    values = BLOCKS.values if has_more else BLOCKS.values[:2]
    yield Axis(BLOCKS, values, first, first, when, seldom_pays=not dialect.quantizes_halves)
    whole = when | {BLOCKS.name: ("whole",)}
    yield Axis(RESIDUALS, RESIDUALS.values, "off", "off", whole, seldom_pays=True)

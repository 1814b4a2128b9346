"""The choices that INT8 leaves to the search."""

from collections.abc import Collection, Iterator, Mapping

from planforge.backends.protocol import Dialect
from planforge.precision.calibration.histogram import METHODS
from planforge.routes.knob import Knob
from planforge.routes.space import Axis

CALIBRATION = Knob("calibration", "graph", "max", METHODS, "How INT8 activations are clipped.")
SMOOTHING = Knob(
    "smoothing",
    "graph",
    "off",
    ("off", "0.5", "0.75"),
    "How much of the activations' outliers moves into the weights.",
    needs=("attention", "conv"),
)
ACTIVATIONS = Knob(
    "activations",
    "graph",
    "static",
    ("static", "dynamic"),
    "Whether INT8 matrix products take calibrated scales, or find one for each token.",
    needs=("attention",),
)
PLACEMENT = Knob(
    "placement",
    "graph",
    "fused",
    ("fused", "inputs", "pooled"),
    "Quantize residual branches and pools' inputs too, or neither, or pools' results as well.",
    needs=("conv",),
)
SHORTCUTS = Knob(
    "shortcuts",
    "graph",
    "apart",
    ("apart", "merged"),
    "Whether a residual block's 1x1 shortcut becomes part of the convolution that it is added to.",
    needs=("conv",),
)


def _strengths(traits: Collection[str] | None) -> tuple[str, ...]:
    """The strongest is for transformers' outliers. On convolutions it fits calibration alone."""
    if traits is None or "attention" in traits:
        return SMOOTHING.values
    return SMOOTHING.values[: 2 if "conv" in traits else 1]


def axes(
    dialect: Dialect, traits: Collection[str] | None, best: Mapping[str, str]
) -> Iterator[Axis]:
    """`best` holds the values that simulated best. A route that passes mostly keeps them."""
    for_speed = (PLACEMENT, SHORTCUTS)
    own = (ACTIVATIONS,) if dialect.quantization == "unsigned" else for_speed
    knobs = [
        knob for knob in (*own, CALIBRATION, SMOOTHING) if traits is None or knob.matters(traits)
    ]
    for knob in knobs:
        when: dict[str, tuple[str, ...]] = {"precision": ("int8",)}
        only_products = knob is CALIBRATION and traits is not None and "conv" not in traits
        if ACTIVATIONS in knobs and only_products:
            when["activations"] = ("static",)
        first = best.get(knob.name, knob.default)
        values = _strengths(traits) if knob is SMOOTHING else knob.values
        remedy = knob not in for_speed and first != "dynamic"
        pays = knob not in for_speed or (knob is SHORTCUTS and "shortcut_conv" in (traits or ()))
        yield Axis(knob, values, first, first, when, remedy=remedy, seldom_pays=not pays)


def recipes(
    dialect: Dialect, traits: Collection[str] | None, given: dict[str, str]
) -> Iterator[dict[str, str]]:
    if given.get("blocks") == "whole":  # so many quantizers always need smoothing
        for method, smoothing in (("mse", "0.5"), ("mse", "0.75"), ("max", "0.75"), ("max", "0.5")):
            yield given | {"calibration": method, "smoothing": smoothing}
        return
    for smoothing in reversed(_strengths(traits)):
        for method in METHODS if smoothing == "off" else ["max"]:
            yield given | {"calibration": method, "smoothing": smoothing}
    if dialect.quantization == "unsigned" and "attention" in (traits or ()):
        yield {"activations": "dynamic", "smoothing": "0.5"}


def toll(recipe: Mapping[str, str]) -> float:
    """Dynamic scales are slower. Until static ones have failed, they must halve the error."""
    return 2 if recipe.get(ACTIVATIONS.name) == "dynamic" else 1

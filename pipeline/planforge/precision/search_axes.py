"""The precision settings, as axes of the search."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from planforge.backends.protocol import BackendInfo, Dialect
from planforge.errors import ConfigError
from planforge.precision.calibration.histogram import METHODS
from planforge.precision.sensitivity.ladder import RUNGS, Ladder
from planforge.precision.settings import PrecisionSettings
from planforge.routes.knob import Knob
from planforge.routes.space import Axis

PRECISION = Knob(
    "precision",
    "graph",
    "fp32",
    ("fp32", "fp16", "int8", "fp8", "bf16", "int4"),
    "The precision that is written into the graph.",
)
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
    "Whether INT8 matrix products take calibrated scales, or find them on each call.",
    needs=("attention",),
)
PLACEMENT = Knob(
    "placement",
    "graph",
    "fused",
    ("fused", "inputs"),
    "Quantize residual branches and pooling too, or only the inputs of weighted nodes.",
    needs=("conv",),
)


def rung_knob(precision: str) -> Knob:
    text = f"Each rung keeps more of the sensitive nodes above {precision}."
    return Knob(f"{precision}_rung", "graph", "0", tuple(map(str, range(RUNGS))), text)


def smoothing_strengths(traits: Collection[str] | None) -> tuple[str, ...]:
    """The strongest is for transformers' outliers. On convolutions it fits calibration alone."""
    if traits is None or "attention" in traits:
        return SMOOTHING.values
    return SMOOTHING.values[: 2 if "conv" in traits else 1]


def wanted_precisions(settings: PrecisionSettings, dialect: Dialect) -> tuple[str, ...]:
    if settings.name == "auto":
        return tuple(value for value in PRECISION.values if value in dialect.precisions)
    return ("fp32" if settings.name == "tf32" else settings.name,)


def graph_axes(
    settings: PrecisionSettings,
    backend: BackendInfo,
    options: Mapping[str, str],
    traits: Collection[str] | None = None,
    ladders: Mapping[str, Ladder] | None = None,
    first_rungs: Mapping[str, int] | None = None,
) -> list[Axis]:
    """Before calibration there are no `ladders`, and every value is taken to be possible."""
    dialect, name, platform = backend.dialect, settings.name, backend.platform
    if name not in ("auto", *dialect.precisions, *dialect.on_request):
        problem = (
            f"{platform.name} {platform.versions['runtime']} on {platform.device} has no {name}."
        )
        fix = f"use auto or one of: {', '.join((*dialect.precisions, *dialect.on_request))}."
        raise ConfigError("precision", name, problem, fix)
    wanted = wanted_precisions(settings, dialect)
    values = tuple(p for p in wanted if p == "fp32" or ladders is None or p in ladders)
    # Where launches do not dominate, INT8 usually wins, but FP16 must be measured in any case.
    guess = next((p for p in ("fp16", "int8") if p in values), values[0])
    axes = [Axis(PRECISION, values, values[0], guess), *_fixed_tf32(name, backend, options)]
    for precision in values[values[0] == "fp32" :]:
        count = RUNGS if ladders is None else len(ladders[precision].rungs)
        knob, first = rung_knob(precision), str((first_rungs or {}).get(precision, 0))
        axes.append(
            Axis(knob, knob.values[:count], first, first, {"precision": (precision,)}, ladder=True)
        )
    if "int8" in values and "quantized" not in (traits or ()):
        axes += _int8_axes(dialect, traits, ladders["int8"].knobs if ladders else {})
    return axes


def _int8_axes(
    dialect: Dialect, traits: Collection[str] | None, best: Mapping[str, str]
) -> Iterator[Axis]:
    """`best` holds the values that simulated best. A route that passes mostly keeps them."""
    knobs = [knob for knob in _int8_knobs(dialect) if traits is None or knob.matters(traits)]
    for knob in knobs:
        when: dict[str, tuple[str, ...]] = {"precision": ("int8",)}
        only_products = knob is CALIBRATION and traits is not None and "conv" not in traits
        # A dynamic range takes padding in, whose outliers smoothing has not seen and may enlarge.
        if ACTIVATIONS in knobs and (knob is SMOOTHING or only_products):
            when["activations"] = ("static",)
        first = best.get(knob.name, knob.default)
        values = smoothing_strengths(traits) if knob is SMOOTHING else knob.values
        yield Axis(
            knob, values, first, first, when, remedy=knob is not PLACEMENT and first != "dynamic"
        )


def all_graph_knobs(dialect: Dialect) -> list[Knob]:
    values = tuple(p for p in PRECISION.values if p in (*dialect.precisions, *dialect.on_request))
    knobs = [replace(PRECISION, values=values), *map(rung_knob, values[1:])]
    return [*knobs, *(_int8_knobs(dialect) if "int8" in values else ())]


def _int8_knobs(dialect: Dialect) -> tuple[Knob, ...]:
    return ACTIVATIONS if dialect.quantization == "unsigned" else PLACEMENT, CALIBRATION, SMOOTHING


def _fixed_tf32(name: str, backend: BackendInfo, options: Mapping[str, str]) -> Iterator[Axis]:
    for knob in backend.knobs:
        if knob.name == "tf32" and name in ("fp32", "tf32"):
            value = "on" if name == "tf32" else "off"
            if options.get("tf32", value) != value:
                problem = f"precision={name} needs it {value}."
                raise ConfigError("backend.options.tf32", options["tf32"], problem, "remove it.")
            yield Axis(knob, (value,), value, value)

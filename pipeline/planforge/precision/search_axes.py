"""The precision settings, as axes of the search."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from planforge.backends.protocol import BackendInfo, Dialect
from planforge.errors import ConfigError
from planforge.precision.quantization import block_knobs
from planforge.precision.registry import PRECISIONS
from planforge.precision.sensitivity.ladder import RUNGS, Ladder
from planforge.precision.settings import PrecisionSettings
from planforge.routes.knob import Knob
from planforge.routes.space import Axis

PRECISION = Knob("precision", "graph", "fp32", tuple(PRECISIONS), "The precision of the graph.")


def rung_knob(precision: str) -> Knob:
    text = f"Each rung keeps more of the sensitive nodes above {precision}."
    return Knob(f"{precision}_rung", "graph", "0", tuple(map(str, range(RUNGS))), text)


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
    likeliest: str = "fp16",
    asked_for: Collection[str] = (),
) -> list[Axis]:
    """Before calibration there are no `ladders`, and every value is taken to be possible.

    A knob that is `asked_for` by name is there with all its values, whatever the model's traits.
    """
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
    guess = next((p for p in (likeliest, "fp16", "int8") if p in values), values[0])
    speeds = {name: kind.speed for name, kind in PRECISIONS.items()}
    axes = [Axis(PRECISION, values, values[0], guess, speeds=speeds)]
    axes += _fixed_tf32(name, backend, options)
    for precision in values[values[0] == "fp32" :]:
        count = RUNGS if ladders is None else ladders[precision].height
        knob, first = rung_knob(precision), str((first_rungs or {}).get(precision, 0))
        axes.append(
            Axis(knob, knob.values[:count], first, first, {"precision": (precision,)}, ladder=True)
        )
    for precision in () if "quantized" in (traits or ()) else values:
        best = ladders[precision].knobs if ladders and precision in ladders else {}
        usual, every = (PRECISIONS[precision].axes(dialect, t, best) for t in (traits, None))
        own = {axis.name: axis for axis in usual}
        named = {axis.name: axis for axis in every if axis.name in asked_for}
        axes += [axis for axis in named.values() if axis.name not in own]
        axes += [replace(a, values=named.get(a.name, a).values) for a in own.values()]
    return [*axes, *_block_axes(values, dialect, traits, ladders)]


def _block_axes(
    precisions: Collection[str],
    dialect: Dialect,
    traits: Collection[str] | None = None,
    ladders: Mapping[str, Ladder] | None = None,
) -> Iterator[Axis]:
    scaled = [p for p in precisions if PRECISIONS[p].needs_scales]
    best = ladders[scaled[0]].knobs if ladders and scaled else {}
    possible = traits is None or ("attention" in traits and "quantized" not in traits)
    knob = block_knobs.BLOCKS
    has_blocks = knob.name in best if ladders else possible
    if scaled and has_blocks and dialect.quantization == "symmetric":
        yield from block_knobs.axes(scaled, dialect, traits, best.get(knob.name, knob.default))


def all_graph_knobs(dialect: Dialect) -> list[Knob]:
    values = tuple(p for p in PRECISION.values if p in (*dialect.precisions, *dialect.on_request))
    knobs = [replace(PRECISION, values=values), *map(rung_knob, values[1:])]
    own = (axis for p in values for axis in PRECISIONS[p].axes(dialect, None, {}))
    return [*knobs, *(axis.knob for axis in (*own, *_block_axes(values, dialect)))]


def _fixed_tf32(name: str, backend: BackendInfo, options: Mapping[str, str]) -> Iterator[Axis]:
    for knob in backend.knobs:
        if knob.name == "tf32" and name in ("fp32", "tf32"):
            value = "on" if name == "tf32" else "off"
            if options.get("tf32", value) != value:
                problem = f"precision={name} needs it {value}."
                raise ConfigError("backend.options.tf32", options["tf32"], problem, "remove it.")
            yield Axis(knob, (value,), value, value)

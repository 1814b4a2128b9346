"""The precision settings, as axes of the search."""

from collections.abc import Mapping

from planforge.backends.protocol import BackendInfo
from planforge.errors import ConfigError
from planforge.precision.settings import PrecisionSettings
from planforge.routes.knob import Knob
from planforge.routes.space import Axis

PRECISION = Knob(
    "precision",
    "graph",
    "fp32",
    ("fp32", "fp16", "bf16", "int8", "fp8", "int4"),
    "The precision that is written into the graph.",
)


def graph_axes(
    settings: PrecisionSettings, backend: BackendInfo, options: Mapping[str, str]
) -> list[Axis]:
    dialect, name = backend.dialect, settings.name
    if name == "auto":
        values = tuple(value for value in PRECISION.values if value in dialect.precisions)
        return [Axis(PRECISION, values, "fp32", "fp16" if "fp16" in values else "fp32")]
    supported = (*dialect.precisions, *dialect.emulated)
    if name not in supported:
        platform = backend.platform
        problem = (
            f"{platform.name} {platform.versions['runtime']} on {platform.device} has no {name}."
        )
        raise ConfigError(
            "precision", name, problem, f"use auto or one of: {', '.join(supported)}."
        )
    graph = "fp32" if name == "tf32" else name
    axes = [Axis(PRECISION, (graph,), graph, graph)]
    for knob in backend.knobs:
        if knob.name == "tf32" and graph == "fp32":
            value = "on" if name == "tf32" else "off"
            if options.get("tf32", value) != value:
                problem = f"precision={name} needs it {value}."
                raise ConfigError("backend.options.tf32", options["tf32"], problem, "remove it.")
            axes.append(Axis(knob, (value,), value, value))
    return axes

"""Spaces as users write them, and their resolution against a backend and a model."""

import graphlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal

from planforge.errors import ConfigError, choices
from planforge.io.records import plain
from planforge.routes import trtexec
from planforge.routes.knob import Knob, Written
from planforge.routes.space import Axis, Space

# Before `space.base`, a project's spaces listed each rewrite. They could know only of these.
_FIRST_REWRITES = frozenset(
    "fold_invariants fused_attention fused_gelu gelu_approximation lean_convs lean_masks "
    "one_token patch_matmul static_shapes transformer_fusions".split()
)
_FIRST_THOROUGH = frozenset(("workspace_mb", "graph_optimization"))  # their `quick` had neither


@dataclass(frozen=True)
class AxisSettings:
    values: list[Written] | None = None
    """The values to search. They default to all that the knob has."""
    first: Written | None = None
    """The value that is usually best. The search tries it early."""
    when: dict[str, Written | list[Written]] = field(default_factory=dict)
    """The knob applies only while these other knobs have one of these values."""


Entry = Written | list[Written] | AxisSettings | None


@dataclass(frozen=True)
class SpaceSettings:
    base: Literal["quick", "thorough"] | None = None
    """The ready-made space to start from. Without one, only the knobs named here are searched."""
    knobs: dict[str, Entry] = field(default_factory=dict)
    """Knob to a value (fixed), a list (searched), `{values, first, when}`, or null (left out)."""
    backends: dict[str, dict[str, Entry]] = field(default_factory=dict)
    """The same, for one backend each. `knobs` wins over these."""
    compiler: list[str] = field(default_factory=list)
    """Patterns for TensorRT's compiler knobs to search over their values. `*` takes them all."""
    expression: str | None = None
    """Compiler knobs in trtexec's syntax, such as `-a=[on|off] -b=2`."""
    route_file: str | None = None
    """A trtexec route file, instead of `expression`."""

    def entries_for(self, backend: str) -> dict[str, Entry]:
        """What the user has written for this backend's knobs."""
        return self.backends.get(backend, {}) | self.knobs

    def is_brief(self, backend: str) -> bool:
        """The quick space, in which the user has asked for nothing more to be searched."""
        own = self.entries_for(backend).values()
        searched = (e for e in own if isinstance(e, AxisSettings | list))
        more = self.compiler or self.expression or self.route_file
        return self.base == "quick" and not more and next(searched, None) is None


def resolve_options(options: Mapping[str, Written], knobs: Sequence[Knob]) -> dict[str, str]:
    """`backend.options`: knob values that hold for every route, the default one included."""
    known = {knob.name: knob for knob in knobs}
    resolved = {}
    for name, written in options.items():
        key = f"backend.options.{name}"
        knob = _find(key, written, name, known)
        resolved[name] = knob.read(key, written)
        _require_usable(key, resolved[name], knob, ())
    return resolved


def resolve_space(
    settings: SpaceSettings,
    backend: str,
    knobs: Sequence[Knob],
    options: Mapping[str, str],
    graph_axes: Sequence[Axis],
    traits: Collection[str] | None,
    graph_knobs: Sequence[Knob] = (),
) -> Space:
    """Without the model's `traits`, every knob is taken to matter.

    `graph_axes` come from the precision settings. A space may narrow them but not widen them, and
    what it says of the other `graph_knobs` does not apply to this target.
    """
    axes = {axis.name: axis for axis in graph_axes}
    known = {
        knob.name: knob for knob in (*knobs, *graph_knobs, *(axis.knob for axis in graph_axes))
    }
    for name, value in options.items():
        _require_usable(f"backend.options.{name}", value, known[name], traits or ())
    own = settings.backends.get(backend, {})
    sections = {"space.base": _offered(settings.base, knobs, own), f"space.backends.{backend}": own}
    sections["space.knobs"] = settings.knobs
    entries = {n: (f"{key}.{n}", e) for key, knobs in sections.items() for n, e in knobs.items()}
    notes = []
    compiler = _compiler_axes(settings, backend, knobs, entries)
    for name, (key, entry) in entries.items():
        knob = _find(key, plain(entry), name, known)
        if entry is None:
            continue
        axis = _axis(key, entry, knob, known)
        if len(axis.values) == 1 and name not in options:
            _require_usable(key, axis.start, knob, traits or ())
        if name in axes:
            axes[name] = _narrow(key, axis, axes[name])
        elif knob in graph_knobs:
            continue
        elif name in options:
            notes.append(f"{name} is not searched: backend.options sets it")
        elif obstacle := knob.obstacle(traits or ()):
            notes.append(f"{name} is not offered: {obstacle}")
        elif len(axis.values) == 1 or traits is None or knob.matters(traits):
            axes[name] = axis
    axes |= {axis.name: axis for axis in compiler if axis.name not in (*entries, *options)}
    constants = {name: options.get(name, knob.default) for name, knob in known.items()}
    notes += _ruled_out([axes[name] for name in settings.knobs if name in axes], axes)
    return Space(_in_order(axes, constants), notes, settings.is_brief(backend))


def _ruled_out(named: Sequence[Axis], axes: Mapping[str, Axis]) -> list[str]:
    return [
        f"{axis.name} is not used: it needs {other}={' or '.join(wanted)}"
        for axis in named
        for other, wanted in axis.when.items()
        if other in axes and set(wanted).isdisjoint(axes[other].values)
    ]


def _offered(base: str | None, knobs: Sequence[Knob], listed: Collection[str]) -> dict[str, Entry]:
    if base is None and _FIRST_REWRITES.intersection(listed):
        base = "thorough" if _FIRST_THOROUGH.intersection(listed) else "quick"
        knobs = [k for k in knobs if k.layer == "graph" and k.name not in _FIRST_REWRITES]
    return {
        k.name: AxisSettings([*values], k.offer.first, {n: [*v] for n, v in k.offer.when.items()})
        for k in knobs
        if base and (values := (base == "thorough" and k.offer.thorough) or k.offer.quick)
    }


def _compiler_axes(
    settings: SpaceSettings, backend: str, knobs: Sequence[Knob], entries: Mapping[str, object]
) -> list[Axis]:
    database = [knob for knob in knobs if knob.layer == "compiler"]
    asked = settings.compiler or settings.expression or [n for n in entries if n.startswith("-")]
    if asked and not database:
        problem = f"the knob database of this {backend} is empty, so it has no compiler knobs."
        fix = "use TensorRT 11.1 or later on Linux, or a space without them."
        raise ConfigError("space", asked, problem, fix)
    axes: dict[str, Axis] = {}
    for pattern in settings.compiler:
        # An open knob has no list of values to search.
        found = [
            k
            for k in database
            if len(k.values) > 1 and fnmatchcase(k.name[1:], pattern.lstrip("-"))
        ]
        if not found:
            fix = "see `planforge knobs` for the names."
            raise ConfigError("space.compiler", pattern, "it matches no compiler knob.", fix)
        axes |= {knob.name: Axis(knob, knob.values, knob.default, knob.default) for knob in found}
    if settings.expression is not None:
        axes |= {
            axis.name: axis for axis in trtexec.parse_expression(settings.expression, database)
        }
    return list(axes.values())


def _find(key: str, written: object, name: str, known: Mapping[str, Knob]) -> Knob:
    if name not in known:
        raise ConfigError(key, written, f"this backend has no knob {name!r}.", choices(name, known))
    return known[name]


def _require_usable(key: str, value: str, knob: Knob, traits: Collection[str]) -> None:
    if value != knob.default and (obstacle := knob.obstacle(traits)):
        raise ConfigError(key, value, f"{obstacle}.", f"remove it, or set it to {knob.default}.")


def _listed(written: Written | list[Written]) -> list[Written]:
    return written if isinstance(written, list) else [written]


def _axis(
    key: str, entry: Written | list[Written] | AxisSettings, knob: Knob, known: Mapping[str, Knob]
) -> Axis:
    written = entry if isinstance(entry, AxisSettings) else AxisSettings(_listed(entry))
    listed = knob.values if written.values is None else written.values
    values = tuple(dict.fromkeys(knob.read(key, value) for value in listed))
    if not values:
        raise ConfigError(key, [], "the list is empty.", "list a value, or write null.")
    start = knob.default if knob.default in values else values[0]
    guess = start if written.first is None else knob.read(f"{key}.first", written.first)
    if guess not in values:
        raise ConfigError(f"{key}.first", guess, "it is not in `values`.", choices(guess, values))
    when = {}
    for other, wanted in written.when.items():
        where = f"{key}.when.{other}"
        when[other] = tuple(
            _find(where, wanted, other, known).read(where, v) for v in _listed(wanted)
        )
    return Axis(knob, values, start, guess, when)


def _narrow(key: str, asked: Axis, allowed: Axis) -> Axis:
    values = tuple(value for value in asked.values if value in allowed.values)
    if not values:
        problem = f"the precision settings allow only {', '.join(allowed.values)}."
        raise ConfigError(key, list(asked.values), problem, "change `precision`, or this list.")
    start = allowed.start if allowed.start in values else values[0]
    guesses = (asked.guess if asked.guess != asked.start else allowed.guess, start)
    guess = next(value for value in guesses if value in values)
    if allowed.ladder:
        values = tuple(value for value in allowed.values if value in values)
    return replace(allowed, values=values, start=start, guess=guess, when=allowed.when | asked.when)


def _in_order(axes: dict[str, Axis], constants: Mapping[str, str]) -> list[Axis]:
    """Puts each axis after those that it depends on, and settles conditions on other knobs."""
    try:
        graphlib.TopologicalSorter({name: axis.when for name, axis in axes.items()}).prepare()
    except graphlib.CycleError as error:
        problem = "these knobs' `when` conditions form a circle."
        raise ConfigError("space", error.args[1], problem, "remove one condition.") from None
    ordered: dict[str, Axis] = {}

    def place(axis: Axis) -> None:
        for other in axis.when:
            if other in axes and other not in ordered:
                place(axes[other])
        when = {name: wanted for name, wanted in axis.when.items() if name in ordered}
        if all(name in when or constants[name] in wanted for name, wanted in axis.when.items()):
            ordered[axis.name] = replace(axis, when=when)

    for axis in axes.values():
        place(axis)
    return list(ordered.values())

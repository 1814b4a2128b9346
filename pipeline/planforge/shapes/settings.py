"""Profiles as users write them, and their resolution against a model."""

from dataclasses import dataclass, field

from planforge.errors import ConfigError, choices
from planforge.io.records import plain
from planforge.shapes.profile import CORNERS, Profile, Range
from planforge.shapes.signature import Signature, TensorSpec, format_shape


@dataclass(frozen=True)
class DimRange:
    min: int
    opt: int
    max: int


@dataclass(frozen=True)
class ProfileSettings:
    dims: dict[str, DimRange | int] = field(default_factory=dict)
    """Sizes by dimension name: `{min, opt, max}`, or one number for a fixed size."""
    inputs: dict[str, Range] = field(default_factory=dict)
    """Whole shapes by input name, as `{min, opt, max}` lists."""
    values: dict[str, Range] = field(default_factory=dict)
    """For each shape-tensor input, the range of its values, as `{min, opt, max}` lists."""


def check_profiles(profiles: dict[str, ProfileSettings]) -> None:
    """What can be checked without the model."""
    for name, settings in profiles.items():
        for dim, sizes in settings.dims.items():
            _check_order(f"profile.{name}.dims.{dim}", plain(sizes), _as_range(sizes), floor=0)
        for input_name, shapes in settings.inputs.items():
            _check_order(f"profile.{name}.inputs.{input_name}", plain(shapes), shapes, floor=0)
        for input_name, values in settings.values.items():
            _check_order(f"profile.{name}.values.{input_name}", plain(values), values, floor=None)


def _as_range(sizes: DimRange | int) -> Range:
    if isinstance(sizes, int):
        return Range((sizes,), (sizes,), (sizes,))
    return Range((sizes.min,), (sizes.opt,), (sizes.max,))


def _check_order(key: str, written: object, found: Range, floor: int | None) -> None:
    if not len(found.min) == len(found.opt) == len(found.max):
        raise ConfigError(key, written, "the lists differ in length.", "give each the same rank.")
    for low, best, high in zip(found.min, found.opt, found.max, strict=True):
        if not low <= best <= high:
            problem = f"min {low} > opt {best}." if low > best else f"opt {best} > max {high}."
            raise ConfigError(key, written, problem, "make min <= opt <= max.")
        if floor is not None and low < floor:
            raise ConfigError(key, written, "a size is negative.", "write the real sizes.")


def resolve_profiles(
    profiles: dict[str, ProfileSettings], signature: Signature
) -> tuple[Profile, ...]:
    """A model with fixed shapes needs no profile in its config."""
    written = profiles or {"main": ProfileSettings()}
    return tuple(_resolve(name, settings, signature) for name, settings in written.items())


def _resolve(name: str, settings: ProfileSettings, signature: Signature) -> Profile:
    key = f"profile.{name}"
    _check_names(key, settings, signature)
    dims = {dim: (_as_range(sizes), f"{key}.dims.{dim}") for dim, sizes in settings.dims.items()}
    for spec in signature.inputs:
        if spec.name in settings.inputs:
            _learn_dims(f"{key}.inputs.{spec.name}", settings.inputs[spec.name], spec, dims)
    shapes = {}
    for spec in signature.inputs:
        for dim in spec.dims:
            if isinstance(dim, str) and dim not in dims:
                raise ConfigError(
                    f"{key}.dims",
                    plain(settings.dims),
                    f"dimension {dim!r} of input {spec} has no range.",
                    f"add `{dim}: {{min: 1, opt: 8, max: 32}}`, with your sizes.",
                )
        ranges = [dims[d][0] if isinstance(d, str) else _as_range(d) for d in spec.dims]
        shapes[spec.name] = Range(*(tuple(r.corner(c)[0] for r in ranges) for c in CORNERS))
        if spec.is_shape_tensor:
            _check_values(key, settings, spec, shapes[spec.name])
    return Profile(name, shapes, dict(settings.values))


def _check_names(key: str, settings: ProfileSettings, signature: Signature) -> None:
    inputs = signature.inputs
    known = {
        "dims": ("dynamic dimension", {d for s in inputs for d in s.dims if isinstance(d, str)}),
        "inputs": ("input", {s.name for s in inputs}),
        "values": ("shape-tensor input", {s.name for s in inputs if s.is_shape_tensor}),
    }
    for section, (noun, names) in known.items():
        for name, value in getattr(settings, section).items():
            if name not in names:
                problem = f"the model has no {noun} {name!r}. It takes: "
                problem += ", ".join(map(str, inputs)) + "."
                fix = choices(name, names)
                raise ConfigError(f"{key}.{section}.{name}", plain(value), problem, fix)


def _learn_dims(
    key: str, shapes: Range, spec: TensorSpec, dims: dict[str, tuple[Range, str]]
) -> None:
    if not (spec.admits(shapes.min) and spec.admits(shapes.max)):
        raise ConfigError(
            key,
            plain(shapes),
            f"the model takes {format_shape(spec.dims)}.",
            "keep its rank and fixed sizes, or export the model with that dimension dynamic.",
        )
    for axis, dim in enumerate(spec.dims):
        sizes = Range(*((shapes.corner(corner)[axis],) for corner in CORNERS))
        if isinstance(dim, str) and dims.setdefault(dim, (sizes, key))[0] != sizes:
            problem = f"axis {axis} is dimension {dim!r}, which {dims[dim][1]} sets otherwise."
            raise ConfigError(key, plain(shapes), problem, "give both the same min, opt and max.")


def _check_values(key: str, settings: ProfileSettings, spec: TensorSpec, shapes: Range) -> None:
    count = shapes.max[0] if shapes.max else 1
    values = settings.values.get(spec.name)
    if values is None or len(values.min) != count:
        low, high = [1] * count, [4] * count
        raise ConfigError(
            f"{key}.values.{spec.name}",
            plain(values),
            f"input {spec} decides a shape, so each of its {count} values needs a range.",
            f"set it to `{{min: {low}, opt: {high}, max: {high}}}`, with your values.",
        )

"""The ranges of shapes that an engine is built for."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from planforge.errors import PlanforgeError
from planforge.shapes.signature import Shape, Signature, format_shape

CORNERS = ("min", "opt", "max")


@dataclass(frozen=True)
class Range:
    min: Shape
    opt: Shape
    max: Shape

    def corner(self, name: str) -> Shape:
        return {"min": self.min, "opt": self.opt, "max": self.max}[name]

    def holds(self, point: Sequence[int]) -> bool:
        return len(point) == len(self.min) and all(
            low <= n <= high for low, n, high in zip(self.min, point, self.max, strict=True)
        )

    def __str__(self) -> str:
        if self.min == self.max:
            return format_shape(self.min)
        return f"{format_shape(self.min)} to {format_shape(self.max)}"


@dataclass(frozen=True)
class Profile:
    name: str
    shapes: dict[str, Range]  # for every input
    values: dict[str, Range] = field(default_factory=dict)  # for every shape tensor

    def misfit(self, feed: Mapping[str, Any]) -> str | None:
        """Why `feed` lies outside this profile, or None if it is inside."""
        for name, allowed in self.shapes.items():
            if not allowed.holds(feed[name].shape):
                found = format_shape(feed[name].shape)
                return f"input {name!r} has shape {found}; profile {self.name!r} takes {allowed}"
        for name, allowed in self.values.items():
            values = feed[name].reshape(-1).tolist()
            if not allowed.holds(values):
                return f"input {name!r} has values {values}; profile {self.name!r} takes {allowed}"
        return None

    def looseness(self) -> tuple[int, int]:
        """How many shapes the profile admits, then how large they get."""
        ranges = [*self.shapes.values(), *self.values.values()]
        spans = (high - low + 1 for r in ranges for low, high in zip(r.min, r.max, strict=True))
        return math.prod(spans), sum(math.prod(r.max) for r in ranges)


def tightest(profiles: Sequence[Profile], feed: Mapping[str, Any]) -> int:
    """The index of the narrowest profile that holds `feed`."""
    misfits = [profile.misfit(feed) for profile in profiles]
    fitting = [index for index, misfit in enumerate(misfits) if misfit is None]
    if not fitting:
        raise PlanforgeError(
            f"no profile fits: {'. '.join(map(str, misfits))}. "
            "Pass a shape in that range, or widen the profile and build again."
        )
    return fitting[0] if len(fitting) == 1 else min(fitting, key=lambda i: profiles[i].looseness())


def fixed_dims(profiles: Sequence[Profile], signature: Signature) -> dict[str, int]:
    """The model's dynamic dimensions that have one and the same size in every profile."""
    sizes: dict[str, set[int]] = {}
    for profile, spec in itertools.product(profiles, signature.inputs):
        allowed = profile.shapes[spec.name]
        for dim, low, high in zip(spec.dims, allowed.min, allowed.max, strict=True):
            if isinstance(dim, str):
                sizes.setdefault(dim, set()).update((low, high))
    return {dim: min(found) for dim, found in sizes.items() if len(found) == 1}

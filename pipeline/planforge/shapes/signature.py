"""What a model takes and returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from planforge.errors import PlanforgeError
from planforge.io.frames import Array

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    # A number is a fixed size and a name is a dynamic one. Only an output's rank can be unknown.
    shape: tuple[int | str, ...] | None
    # The values of a shape tensor decide the shape of other tensors.
    is_shape_tensor: bool = False

    @property
    def dims(self) -> tuple[int | str, ...]:
        return self.shape or ()

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{format_shape(self.dims)}"

    def admits(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(isinstance(d, str) or d == n for d, n in zip(self.shape, shape, strict=True))
        )

    def convert(self, array: Array) -> Array:
        """`array` in this tensor's type, provided that no value changes."""
        if array.dtype == self.dtype:
            return array
        if array.dtype.kind in "biuf":
            with np.errstate(invalid="ignore", over="ignore"):
                converted = array.astype(self.dtype)
            if np.array_equal(converted, array):
                return converted
        raise PlanforgeError(
            f"input {self.name!r} is {array.dtype}, and converting it to {self.dtype} would change "
            f"its values. Pass {self.dtype}."
        )


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def check_names(self, feed: Mapping[str, Any]) -> None:
        names = [spec.name for spec in self.inputs]
        problems = [f"input {name!r} is missing" for name in names if name not in feed]
        problems += [f"there is no input {name!r}" for name in feed if name not in names]
        if problems:
            takes = ", ".join(map(str, self.inputs))
            raise PlanforgeError(f"{'; '.join(problems)}. The model takes: {takes}.")

    def sizes(self, feed: Mapping[str, Any]) -> dict[str, int]:
        """The size of each named dimension in `feed`, which must have the model's shapes."""
        seen: dict[str, tuple[int, str]] = {}
        for spec in self.inputs:
            shape = feed[spec.name].shape
            if not spec.admits(shape):
                raise PlanforgeError(
                    f"input {spec.name!r} has shape {format_shape(shape)}, but the model takes "
                    f"{format_shape(spec.dims)}."
                )
            for dim, size in zip(spec.dims, shape, strict=True):
                if isinstance(dim, str) and seen.setdefault(dim, (size, spec.name))[0] != size:
                    raise PlanforgeError(
                        f"dimension {dim!r} is {size} in input {spec.name!r} but {seen[dim][0]} in "
                        f"input {seen[dim][1]!r}. They must be equal."
                    )
        return {dim: size for dim, (size, _) in seen.items()}


def format_shape(shape: Sequence[int | str]) -> str:
    return "[" + ", ".join(map(str, shape)) + "]"

"""The part of a sample's output that a check's `slice` names."""

import re
from collections.abc import Iterable
from types import EllipsisType

import numpy as np

from planforge.errors import ConfigError
from planforge.io.frames import Array


def parse_slice(key: str, text: str | None) -> tuple[slice | int | EllipsisType, ...]:
    parts: list[slice | int | EllipsisType] = []
    for part in (text or "...").strip("[] ").replace(" ", "").split(","):
        if part == "...":
            parts.append(...)
        elif re.fullmatch(r"-?[0-9]+", part):
            parts.append(int(part))
        elif re.fullmatch(r"(-?[0-9]+)?(:(-?[0-9]+)?){1,2}", part):
            parts.append(slice(*(int(number) if number else None for number in part.split(":"))))
        else:
            raise ConfigError(key, text, "it is not a slice.", "write it like '..., 4:'.")
    return tuple(parts)


def cut(key: str, values: Array, text: str | None) -> Array:
    try:
        part = np.asarray(values[parse_slice(key, text)])
    except (IndexError, ValueError):
        part = values[:0] if values.ndim else np.empty(0)
    if values.size and not part.size:
        problem = f"it selects nothing of a sample's output, whose shape is {list(values.shape)}."
        raise ConfigError(key, text, problem, "leave the batch axis out of it.")
    return part


def axes_left(rank: int, text: str | None) -> list[int]:
    """The axes that a slice does not drop, counted from the end."""
    parts = parse_slice("", text)
    split = parts.index(...) if ... in parts else len(parts)
    dropped = {
        place - (rank if place < split else len(parts))
        for place, part in enumerate(parts)
        if isinstance(part, int)
    }
    return [axis for axis in range(-rank, 0) if axis not in dropped]


def selected(key: str, shape: tuple[int, ...], texts: Iterable[str]) -> Array:
    """True for the elements that any of the slices names."""
    chosen = np.zeros(shape, bool)
    for text in texts:
        if cut(key, chosen, text).size:
            chosen[parse_slice(key, text)] = True
    return chosen

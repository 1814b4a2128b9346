"""Which of a user's own Python a stage runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from planforge.io import digests
from planforge.project import slices


@dataclass(frozen=True)
class OwnCode:
    key: str  # names the stage, the code and its arguments
    is_python: bool  # otherwise only the arguments are the user's
    texts: tuple[str, ...]  # the arguments that could be paths


def own_code(config: object) -> OwnCode | None:
    """`config` is a slice."""
    arguments: dict[str, Any] = {}
    if isinstance(config, slices.ExportSlice):
        names, arguments = [*config.model.code().values()], config.model.args
    elif isinstance(config, slices.PrepareSlice):
        names = [*config.data.code().values()] or config.data.scripts()
        arguments = config.data.loader_args
    elif isinstance(config, (slices.TuneSlice, slices.ValidateSlice)):
        names = sorted(set(config.gate.code().values()))
    else:
        return None
    stage = next(name for name, kind in slices.RUN_CODE.items() if isinstance(config, kind))
    # The arguments may hold secrets, and the key goes into git.
    key = " ".join((stage, *names, digests.of_value(arguments)[:8]))
    return OwnCode(key, bool(names), tuple(_texts(arguments))) if names or arguments else None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)

"""Overrides as they are typed on a command line."""

from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from planforge.config.params import Overrides, leaves
from planforge.config.schema import GROUPS
from planforge.errors import PlanforgeError


def parse_overrides(arguments: Sequence[str]) -> Overrides:
    groups = {}
    values: list[tuple[tuple[str, ...], object]] = []
    for argument in arguments:
        try:
            override = OverridesParser.create().parse_override(argument)
        except HydraException as error:
            reason = str(error).partition("\n")[0]
            raise PlanforgeError(
                f"{argument!r} is not an override ({reason}). Write KEY=VALUE, and put a value "
                "with special characters in quotes that your shell passes on."
            ) from None
        if override.is_sweep_override():
            raise PlanforgeError(
                f"{argument!r} is a sweep. Queue sweeps with `dvc exp run --queue`."
            )
        key, value = override.key_or_group, None if override.is_delete() else override.value()
        if key in GROUPS and isinstance(value, (str, int)):
            groups[key] = str(value)
        else:
            values += leaves(tuple(key.removeprefix("set.").split(".")), value)
    return Overrides(groups, tuple(values))

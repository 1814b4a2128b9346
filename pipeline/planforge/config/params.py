"""`params.yaml`: the overrides, exports and targets."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from planforge.config.schema import GROUPS
from planforge.errors import ConfigError, PlanforgeError, choices

FORMAT_VERSION = 1
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")
# Under the other groups, `dvc exp run -S ++model.x=1` would silently replace `model: name`.
TAKE_MAPPINGS = ("tune", "release")


@dataclass(frozen=True)
class Overrides:
    groups: dict[str, str] = field(default_factory=dict)  # group -> file in conf/
    values: tuple[tuple[tuple[str, ...], Any], ...] = ()  # keys -> value, applied in order

    def then(self, later: "Overrides") -> "Overrides":
        return Overrides(self.groups | later.groups, self.values + later.values)

    def __str__(self) -> str:
        values = (f"{'.'.join(keys)}={value}" for keys, value in self.values)
        return " ".join((*(f"{group}={name}" for group, name in self.groups.items()), *values))


@dataclass(frozen=True)
class Params:
    overrides: Overrides
    exports: dict[str, Overrides]
    targets: dict[str, tuple[str, Overrides]]  # name -> its export, and its own overrides

    def for_export(self, name: str) -> Overrides:
        return self.overrides.then(self.exports[name])

    def for_target(self, name: str) -> Overrides:
        if name not in self.targets:
            raise ConfigError("target", name, "params.yaml lacks it.", choices(name, self.targets))
        export, own = self.targets[name]
        return self.for_export(export).then(own)


def read_params(path: Path) -> Params:
    try:
        content: Any = OmegaConf.to_container(OmegaConf.load(path))
    except FileNotFoundError:
        raise PlanforgeError(
            f"there is no {path} here. Make a project with `planforge init`."
        ) from None
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeError, OSError) as error:
        raise PlanforgeError(f"{path} is not valid YAML: {error}") from None
    content = dict(_mapping(path.name, content))
    version = content.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ConfigError("format_version", version, "it is unknown.", "upgrade planforge.")
    exports = {
        name: _overrides(f"exports.{name}.", entry)
        for name, entry in _entries("exports", content.pop("exports", None))
    }
    targets = {
        name: _target(name, entry, exports)
        for name, entry in _entries("targets", content.pop("targets", None))
    }
    return Params(_overrides("", content), exports, targets)


def _mapping(key: str, value: Any) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise ConfigError(key, value, "it is not a mapping.", "write `key: value` pairs, or {}.")
    return value


def _entries(key: str, entries: Any) -> Iterator[tuple[str, dict[Any, Any]]]:
    if not _mapping(key, entries):
        raise ConfigError(key, entries, "it is empty.", "add an entry such as `main`.")
    for name, entry in entries.items():
        # Names become paths and parts of commands.
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            problem = (
                "a name is made of letters, digits, `_` and `-`, and YAML must read it as text."
            )
            raise ConfigError(key, name, problem, "rename it.")
        yield name, dict(_mapping(f"{key}.{name}", {} if entry is None else entry))


def _target(
    name: str, entry: dict[Any, Any], exports: dict[str, Overrides]
) -> tuple[str, Overrides]:
    export = entry.pop("export", None)
    if not isinstance(export, str) or export not in exports:
        problem = "there is no such entry under `exports`."
        raise ConfigError(f"targets.{name}.export", export, problem, choices(export, exports))
    overrides = _overrides(f"targets.{name}.", entry)
    for group in (*overrides.groups, *(keys[0] for keys, _ in overrides.values)):
        if group in ("model", "data"):
            problem = "the model and the data belong to an export, which targets share."
            raise ConfigError(f"targets.{name}", group, problem, "move it under `exports`.")
    return export, overrides


def _overrides(prefix: str, entry: dict[Any, Any]) -> Overrides:
    groups, values = {}, []
    last = _mapping(f"{prefix}set", entry.pop("set", None) or {})
    for group, value in entry.items():
        if group not in GROUPS:
            fix = choices(group, (*GROUPS, "set"))
            raise ConfigError(
                f"{prefix}{group}", value, "there is no such key in params.yaml.", fix
            )
        if isinstance(value, dict) and group in TAKE_MAPPINGS:
            values += [leaf for leaf in leaves((group,), value) if leaf[1] is not None]
        elif isinstance(value, (dict, list)):
            raise ConfigError(
                f"{prefix}{group}",
                value,
                f"it must name a file in conf/{group}.",
                f"put single keys under `set`, as in `-S ++{prefix}set.{group}.KEY=VALUE`.",
            )
        elif value is not None:
            groups[group] = str(value)
    for key, value in last.items():
        values += leaves(tuple(str(key).split(".")), value)
    return Overrides(groups, tuple(values))


def leaves(keys: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from leaves((*keys, str(key)), item)
    else:
        yield keys, value

"""The config groups and their types."""

import dataclasses
import json
import typing
from dataclasses import dataclass, field
from typing import Any

import pydantic

from planforge.accuracy.checks import named_checks
from planforge.accuracy.settings import CheckSettings, GateSettings
from planforge.accuracy.tasks.retrieval import INT8_LIMIT
from planforge.backends.registry import BACKENDS
from planforge.backends.settings import BackendSettings
from planforge.data.settings import DataSettings
from planforge.errors import ConfigError, PlanforgeError, choices
from planforge.precision.settings import PrecisionSettings
from planforge.release.settings import ReleaseSettings
from planforge.routes.settings import SpaceSettings
from planforge.shapes.settings import ProfileSettings, check_profiles
from planforge.sources.settings import ModelSettings
from planforge.tuning.settings import TuneSettings


@dataclass(frozen=True)
class Settings:
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    profile: dict[str, ProfileSettings] = field(default_factory=dict)
    precision: PrecisionSettings = field(default_factory=PrecisionSettings)
    backend: BackendSettings = field(default_factory=BackendSettings)
    space: SpaceSettings = field(default_factory=SpaceSettings)
    tune: TuneSettings = field(default_factory=TuneSettings)
    gate: GateSettings = field(default_factory=GateSettings)
    release: ReleaseSettings = field(default_factory=ReleaseSettings)

    __pydantic_config__ = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


GROUPS = tuple(group.name for group in dataclasses.fields(Settings))
_ADAPTER = pydantic.TypeAdapter(Settings)


def typed(config: Any) -> Settings:
    """Checks a composed config, as far as that can be done without the model or the backend."""
    if isinstance(config.get("tune"), dict) and "from" in config["tune"]:
        config["tune"]["from_"] = config["tune"].pop("from")  # a keyword cannot name a field
    try:
        settings = _ADAPTER.validate_json(json.dumps(config, default=str))
    except pydantic.ValidationError as error:
        raise _explain(error.errors(), config) from None
    for group in (settings.model, settings.data, settings.tune):
        group.check()
    settings = dataclasses.replace(settings, gate=_gate_for(settings.model, settings.gate))
    named_checks(settings.gate)
    check_profiles(settings.profile)
    for name, knobs in settings.space.backends.items():
        if name not in BACKENDS:
            problem = "there is no such backend."
            raise ConfigError(
                f"space.backends.{name}", list(knobs), problem, choices(name, BACKENDS)
            )
    return settings


def _gate_for(model: ModelSettings, gate: GateSettings) -> GateSettings:
    """A step that the config appends to the model leaves no doubt of its task."""
    if gate.checks or not (model.embedding or model.nms):
        return gate
    checks = (
        {"detection": CheckSettings()}
        if model.nms
        else {"embedding": CheckSettings(limit=INT8_LIMIT)}
    )
    return dataclasses.replace(gate, checks=checks)


def _explain(errors: list[Any], config: Any) -> PlanforgeError:
    """A value that fits no member of a union has an error for each. The deepest says most."""
    located = [(_keys(error, config), error) for error in errors]
    top = located[0][0][:2]
    keys, error = max(
        (pair for pair in located if pair[0][:2] == top),
        key=lambda pair: (len(pair[0]), pair[1]["type"] == "unexpected_keyword_argument"),
    )
    key = ".".join(map(str, keys)).replace("tune.from_", "tune.from")
    if error["type"] == "unexpected_keyword_argument":
        known = _field_names(keys[:-1])
        return ConfigError(key, error["input"], "there is no such key.", choices(keys[-1], known))
    if error["type"] == "missing":
        return ConfigError(key, None, "it is missing.", "give it a value.")
    wanted = [e["msg"].removeprefix("Input should be ") for k, e in located if k == keys]
    expected = " or ".join(dict.fromkeys(wanted)).replace("an object", "a mapping")
    fix = f"write {expected}" + ("; put text in quotes." if "string" in expected else ".")
    return ConfigError(key, error["input"], "it has the wrong type or value.", fix)


def _keys(error: Any, config: Any) -> list[str | int]:
    """The error's location, without the names of union members that pydantic puts in it."""
    keys: list[str | int] = []
    node = config
    for part in error["loc"]:
        if isinstance(node, list) and isinstance(part, int):
            keys.append(part)
            node = node[part]
        elif isinstance(node, dict) and part in map(str, node):
            keys.append(part)
            node = next(value for name, value in node.items() if str(name) == part)
    return [*keys, error["loc"][-1]] if error["type"] == "missing" else keys


def _field_names(keys: list[str | int]) -> list[str]:
    def members(kind: Any) -> list[Any]:
        is_union = typing.get_origin(kind) not in (None, dict, list, tuple)
        return list(typing.get_args(kind)) if is_union else [kind]

    kinds: list[Any] = [Settings]
    for key in keys:
        inner = [
            typing.get_type_hints(kind).get(str(key))
            if dataclasses.is_dataclass(kind)
            else typing.get_args(kind)[-1]
            for kind in kinds
            if dataclasses.is_dataclass(kind) or typing.get_args(kind)
        ]
        kinds = [member for kind in inner for member in members(kind)]
    return [
        f.name.rstrip("_")
        for k in kinds
        if dataclasses.is_dataclass(k)
        for f in dataclasses.fields(k)
    ]

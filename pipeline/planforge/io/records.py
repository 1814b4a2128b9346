"""Dataclasses to and from JSON. The loader and the worker have no validation library to lean on."""

import dataclasses
import functools
import json
import os
import types
import typing
from pathlib import Path
from typing import Any, TypeVar, cast

T = TypeVar("T")


def plain(value: Any) -> Any:
    """`value` as the lists, dicts and scalars that JSON can hold."""
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, typing.Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value


def parse(kind: type[T], data: Any) -> T:
    """The inverse of `plain`. Unknown fields are skipped, so a format can gain some."""
    return cast(T, _parse(kind, data))


@functools.cache
def _fields(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _parse(kind: Any, data: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        fitting = [option for option in arguments if _holds(option, data)]
        return _parse(fitting[0], data) if fitting else data
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = _fields(kind)
        return kind(**{k: _parse(fields[k], v) for k, v in data.items() if k in fields})
    if origin in (list, tuple):
        return origin(_parse(arguments[0], item) for item in data)
    if origin is dict:
        return {key: _parse(arguments[1], item) for key, item in data.items()}
    return data


def _holds(kind: Any, data: Any) -> bool:
    if isinstance(data, dict):
        return dataclasses.is_dataclass(kind) or typing.get_origin(kind) is dict
    return isinstance(data, list) and typing.get_origin(kind) in (list, tuple)


def read(kind: type[T], path: Path) -> T:
    return parse(kind, json.loads(path.read_text(encoding="utf-8")))


def write(path: Path, value: Any) -> None:
    text = json.dumps(plain(value), indent=2, allow_nan=False)
    write_atomically(path, (text + "\n").encode())


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

"""Writes docs/config.md from the settings' types and docstrings: python docs/generate_config.py"""

import ast
import dataclasses
import inspect
import itertools
import json
import types
import typing
from collections.abc import Iterator
from pathlib import Path

from planforge.config.schema import Settings
from planforge.io.records import plain

PAGE = Path(__file__).with_name("config.md")
INTRO = """# Config reference

Each section is a folder of `conf/`. [Projects](projects.md) says how to choose and override its
files. `NAME` stands for a name of your own. This page is written by `docs/generate_config.py`.
"""
WORDS = {str: "text", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def descriptions(kind: type) -> dict[str, str]:
    body = ast.parse(inspect.getsource(kind)).body[0].body
    return {
        field.target.id: text.value.value
        for field, text in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def type_name(kind: typing.Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(type_name, arguments)))
    return "list" if origin in (list, tuple) else WORDS.get(kind, "mapping")


def default_of(field: dataclasses.Field[object]) -> str:
    made = (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )
    return "required" if made is dataclasses.MISSING else f"`{json.dumps(plain(made))}`"


def rows(key: str, kind: typing.Any) -> Iterator[str]:
    """The keys that lie within a value of this type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (dict, list):
        yield from rows(f"{key}.NAME" if origin is dict else f"{key}[]", arguments[-1])
    elif origin in (typing.Union, types.UnionType):
        for member in arguments:
            yield from rows(key, member)
    elif dataclasses.is_dataclass(kind):
        described, hints = descriptions(kind), typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            name, hint = f"{key}.{field.name.rstrip('_')}", hints[field.name]
            if field.name in described:
                text = described[field.name].replace("|", "\\|")
                yield f"| `{name}` | {type_name(hint)} | {default_of(field)} | {text} |"
            if name != "space.backends":  # its entries are those of space.knobs
                yield from rows(name, hint)


def page() -> str:
    lines = [INTRO]
    for group, kind in typing.get_type_hints(Settings).items():
        lines += [f"## {group}", "", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
        lines += [*rows(group, kind), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

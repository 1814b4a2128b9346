"""Nodes that the user has pinned to a precision."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import onnx_ir as ir

from planforge.errors import ConfigError, choices
from planforge.graph import queries

Pins = Mapping[Any, Sequence[str]]  # precision -> patterns


def _matches(pattern: str, node: ir.Node) -> bool:
    name = queries.name_of(node)
    return pattern in (name, f"op:{node.op_type}") or fnmatchcase(name, pattern)


def resolve(pins: Pins, nodes: Iterable[ir.Node]) -> dict[str, str]:
    """Node name -> precision. A node that is named exactly goes by that; else the last pin wins."""
    found = {}
    for node in nodes:
        name = queries.name_of(node)
        matching = [(name in ps, p) for p, ps in pins.items() if any(_matches(x, node) for x in ps)]
        if matching:
            found[name] = max(reversed(matching), key=lambda match: match[0])[1]
    return found


def check(pins: Pins, nodes: Sequence[ir.Node]) -> None:
    for precision, patterns in pins.items():
        for pattern in patterns:
            if not any(_matches(pattern, node) for node in nodes):
                by_op = pattern.startswith("op:")
                known = {f"op:{n.op_type}" if by_op else queries.name_of(n) for n in nodes}
                key = f"precision.pin.{precision}"
                raise ConfigError(key, pattern, "it matches no node.", choices(pattern, known))

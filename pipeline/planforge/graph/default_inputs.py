"""Inputs that have a default value. Old exporters list every weight as one."""

from collections.abc import Collection

import onnx_ir as ir

from planforge.errors import ConfigError, choices
from planforge.graph import queries


def names(model: ir.Model) -> list[str]:
    return [queries.name_of(value) for value in model.graph.inputs if value.is_initializer()]


def freeze(model: ir.Model, overridden: Collection[str]) -> tuple[str, ...]:
    """Makes the `overridden` ones plain inputs, and the others constants. Returns the others."""
    graph, with_default = model.graph, names(model)
    for name in overridden:
        if name not in with_default:
            problem = "the model has no such input with a default value."
            raise ConfigError("model.overridden_inputs", name, problem, choices(name, with_default))
    for name in with_default:
        if name in overridden:
            graph.initializers.pop(name).const_value = None
        else:
            graph.inputs.remove(graph.initializers[name])
    return tuple(name for name in with_default if name not in overridden)

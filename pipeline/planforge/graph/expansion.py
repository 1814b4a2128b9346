"""Replacing an op by the simpler ones that ONNX defines it with."""

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from planforge.backends.protocol import Refused
from planforge.graph import cleanup, queries

_EXPANDED = "planforge.expanded"


class Undefined(Refused):
    def __init__(self, node: ir.Node) -> None:
        super().__init__(f"node {node.name!r} ({node.op_type}) has no definition in other ops.")
        self.node = node


def expand(model: ir.Model, is_unwanted: Callable[[str], bool]) -> bool:
    """Also where a definition uses such an op. Returns whether there was any."""
    source, changed = queries.opset(model), False
    while nodes := [n for n in model.graph.all_nodes() if queries.op(n) and is_unwanted(n.op_type)]:
        for index, node in enumerate(nodes):
            function = _definition(node, source)
            function.domain, function.name = _EXPANDED, f"{node.op_type}_{index}"
            for inner in function:
                inner.name = f"{node.name}/{inner.op_type}"
            function.opset_imports[""] = source
            model.functions[function.identifier()] = function
            model.opset_imports[_EXPANDED] = 1
            node.domain, node.op_type = function.domain, function.name
        common.InlinePass()(model)
        common.NameFixPass()(model)
        cleanup.fold_constants(model)  # definitions compute their axes and constants
        changed = True
    model.opset_imports.pop(_EXPANDED, None)
    return changed


def _definition(node: ir.Node, source: int) -> ir.Function:
    schema: Any = onnx.defs.get_schema(node.op_type, source)
    for name, formal in schema.attributes.items():
        if name not in node.attributes and formal.default_value.name:
            node.attributes[name] = ir.serde.deserialize_attribute(formal.default_value)
    proto = onnx.FunctionProto()
    # A definition for a later opset than the model's may use ops that it lacks.
    dependent, plain = (
        max((version for version in versions if version <= source), default=0)
        for versions in (
            schema.context_dependent_function_opset_versions,
            schema.function_opset_versions,
        )
    )
    if dependent:
        types = [onnx.TypeProto() for _ in node.inputs]
        for kind, value in zip(types, node.inputs, strict=True):
            if value is not None:
                kind.CopyFrom(ir.serde.serialize_value(value).type)
        arguments = (
            ir.serde.serialize_node(node).SerializeToString(),
            [t.SerializeToString() for t in types],
        )
        proto.ParseFromString(
            schema.get_context_dependent_function_with_opset_version(dependent, *arguments)
        )
    elif plain:
        proto.ParseFromString(schema.get_function_with_opset_version(plain))
    if not proto.node:
        raise Undefined(node)
    del proto.output[len(node.outputs) :]  # optional ones are listed, but not computed
    for index, value in enumerate(node.outputs):
        if not value.name:  # left out, but the later ones must keep their places
            proto.output[index] = value.name = f"{node.name}/unused_{index}"
            proto.node.add(op_type="Identity", input=proto.input[:1], output=[value.name])
    return ir.serde.deserialize_function(proto)

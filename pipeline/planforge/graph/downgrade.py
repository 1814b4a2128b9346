"""Lowering a graph's opset. ONNX's converter has few adapters in this direction."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from planforge.backends.protocol import Refused
from planforge.graph import cleanup, queries
from planforge.graph.edit import Editor

_EXPANDED = "planforge.expanded"


def downgrade(model: ir.Model, target: int) -> None:
    source = queries.opset(model)
    while _expand_missing_ops(model, source, target):
        common.InlinePass()(model)
        common.NameFixPass()(model)
        cleanup.fold_constants(model)  # definitions compute their axes and constants
    model.opset_imports.pop(_EXPANDED, None)
    for node in model.graph.all_nodes():
        node.version = None
        if queries.op(node) and onnx.defs.get_schema(node.op_type, source).since_version > target:
            _adapt(node, source, target)
    model.opset_imports[""] = target
    model.ir_version = min(model.ir_version, 8 if target < 19 else 10)
    common.RemoveUnusedNodesPass()(model)


def _refusal(node: ir.Node, target: int, why: str) -> Refused:
    return Refused(
        f"node {node.name!r} ({node.op_type}) cannot be written in opset {target}, the newest that "
        f"this runtime takes: {why}. Export the model with that opset, or use a newer runtime."
    )


def _expand_missing_ops(model: ir.Model, source: int, target: int) -> bool:
    """Points each op that the target lacks at the function that defines it."""
    missing = [
        node
        for node in model.graph.all_nodes()
        # GroupNormalization exists from 18 on, but with another meaning before 21.
        if queries.op(node)
        and (
            not onnx.defs.has(node.op_type, target)
            or (node.op_type == "GroupNormalization" and target < 21)
        )
    ]
    for index, node in enumerate(missing):
        function = _definition(node, source, target)
        function.domain, function.name = _EXPANDED, f"{node.op_type}_{index}"
        for inner in function:
            inner.name = f"{node.name}/{inner.op_type}"
        function.opset_imports[""] = source
        model.functions[function.identifier()] = function
        model.opset_imports[_EXPANDED] = 1
        node.domain, node.op_type = function.domain, function.name
    return bool(missing)


def _definition(node: ir.Node, source: int, target: int) -> ir.Function:
    schema: Any = onnx.defs.get_schema(node.op_type, source)
    for name, formal in schema.attributes.items():
        if name not in node.attributes and formal.default_value.name:
            node.attributes[name] = ir.serde.deserialize_attribute(formal.default_value)
    proto = onnx.FunctionProto()
    if schema.has_context_dependent_function:
        types = [onnx.TypeProto() for _ in node.inputs]
        for kind, value in zip(types, node.inputs, strict=True):
            if value is not None:
                kind.CopyFrom(ir.serde.serialize_value(value).type)
        arguments = (
            ir.serde.serialize_node(node).SerializeToString(),
            [t.SerializeToString() for t in types],
        )
        proto.ParseFromString(schema.get_context_dependent_function(*arguments))
    elif schema.has_function:
        proto = schema.function_body
    if not proto.node:
        raise _refusal(node, target, "it has no definition in older ops")
    del proto.output[len(node.outputs) :]  # optional ones are listed, but not computed
    return ir.serde.deserialize_function(proto)


def _adapt(node: ir.Node, source: int, target: int) -> None:
    """Most new versions only add types, or attributes whose defaults keep the old behaviour."""
    new, old = (onnx.defs.get_schema(node.op_type, version) for version in (source, target))
    if node.op_type.startswith("Reduce") and "axes" in old.attributes:
        if (given := queries.input_at(node, 1)) is not None:
            if (axes := queries.constant(given)) is None:
                raise _refusal(node, target, "its axes are not constant")
            if axes.size:
                node.attributes["axes"] = ir.AttrInt64s("axes", axes.reshape(-1).tolist())
        if "axes" in node.attributes:
            node.attributes.pop("noop_with_empty_axes", None)
        node.resize_inputs(1)
    elif node.op_type == "Split" and "num_outputs" not in old.attributes:
        node.attributes.pop("num_outputs", None)  # an uneven split then fails in the parser
    elif node.op_type == "GridSample" and old.since_version < 20 <= new.since_version:
        mode = node.attributes.get_string("mode", "linear")
        node.attributes["mode"] = ir.AttrString("mode", mode if mode == "nearest" else f"bi{mode}")
    for name in [name for name in node.attributes if name not in old.attributes]:
        value, default = node.attributes.pop(name).value, new.attributes[name].default_value
        usual = ir.serde.deserialize_attribute(default).value if default.name else None
        if value != usual and not (name == "dilations" and set(value) == {1}):
            raise _refusal(node, target, f"it sets {name}")
    if any(value is not None for value in node.inputs[old.max_input :]):
        raise _refusal(node, target, "it has an input that was added later")
    node.resize_inputs(min(len(node.inputs), old.max_input))


def slice_shapes(model: ir.Model) -> None:
    """Spells out `start` and `end` of Shape, which TensorRT 8.6 silently ignores."""
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if queries.op(node) == "Shape" and node.attributes:
            get, integer = node.attributes.get_int, ir.DataType.INT64
            ends = (get("start", 0), get("end", 2**31 - 1))
            bounds = [editor.constant(f"{node.name}/bound", np.array([end])) for end in ends]
            whole = editor.before(node, "Shape", node.inputs[0], dtype=integer)
            editor.supersede(node.outputs[0], editor.before(node, "Slice", whole, *bounds))
    editor.finish()

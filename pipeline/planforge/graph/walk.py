"""Questions about nodes and values that several passes ask."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from planforge.frames import Array

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
SHAPE_READERS = frozenset({"Shape", "Size"})
# Ops that rearrange or select values without computing new ones.
MOVEMENT = frozenset(
    "Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape "
    "Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where".split()
)


def op(node: ir.Node | None) -> str:
    """The type of a standard node, and an empty string for a plugin or for no node."""
    standard = node is not None and node.domain in ("", "ai.onnx") and onnx.defs.has(node.op_type)
    return node.op_type if node is not None and standard else ""


def is_plugin(node: ir.Node) -> bool:
    """TensorRT finds plugins by name alone, so they are often put in the standard domain."""
    return not op(node) and node.domain not in ("ai.onnx.ml", "com.microsoft")


def opset(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def name_of(item: ir.Node | ir.Value) -> str:
    """Export names every node and value."""
    assert item.name
    return item.name


def present_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def constant(value: ir.Value | None) -> Array | None:
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    if value is None or (value.const_value is not None and value.const_value.size != 1):
        return None
    array = constant(value)
    return float(array.reshape(())) if array is not None and array.size == 1 else None


def consumers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read `value`, leaving out those that read only its shape."""
    return [node for node in value.consumers() if op(node) not in SHAPE_READERS]


def sole_consumer(value: ir.Value) -> ir.Node | None:
    readers = consumers(value)
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def data_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """The nodes whose results depend on the values of the inputs, not just on their shapes."""
    data = {value for graph in model.graphs() for value in graph.inputs}
    for node in model.graph.all_nodes():
        reads_data = op(node) not in SHAPE_READERS and any(v in data for v in node.inputs)
        if reads_data or op(node) in CONTROL_FLOW:
            data.update(node.outputs)
            yield node

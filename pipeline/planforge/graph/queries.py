"""Questions about nodes and values that several passes ask."""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from planforge.io.frames import Array

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
NOISE = "/equal_noise/"  # in the name of each node that stands in for a random op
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


def makes_noise(node: ir.Node) -> bool:
    return NOISE in (node.name or "")


def is_noise_lookup(node: ir.Node) -> bool:
    """It looks constant, but becomes a random op again, so no pass may rely on its values."""
    return op(node) == "Gather" and str(present_inputs(node)[0].name).endswith(f"{NOISE}table")


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def opset(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def name_of(item: ir.Node | ir.Value) -> str:
    """Export names every node and value."""
    assert item.name
    return item.name


def is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def is_fp32(value: ir.Value) -> bool:
    """A sequence has its elements' dtype, and an optional output that is left out has no name."""
    return value.type == ir.TensorType(ir.DataType.FLOAT) and bool(value.name)


def present_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def constant(value: ir.Value | None) -> Array | None:
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def fill(constant_of_shape: ir.Node) -> Array:
    value = constant_of_shape.attributes.get_tensor("value")
    return np.zeros((), np.float32) if value is None else value.numpy().reshape(())


def scalar(value: ir.Value | None) -> float | None:
    if value is None or (value.const_value is not None and value.const_value.size != 1):
        return None
    array = constant(value)
    return float(array.reshape(())) if array is not None and array.size == 1 else None


def numbers(node: ir.Node) -> list[float | None]:
    """Each input that is one number, unless its shape could add axes to the node's result."""
    operands = present_inputs(node)
    rank = max((len(v.shape or ()) for v in operands if scalar(v) is None), default=0)
    return [scalar(v) if len(v.shape or ()) <= rank else None for v in operands]


def consumers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read `value`, leaving out those that read only its shape."""
    return [node for node in value.consumers() if op(node) not in SHAPE_READERS]


def sole_consumer(value: ir.Value) -> ir.Node | None:
    readers = consumers(value)
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def data_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """The nodes whose results depend on the values of the inputs or on noise, not just on shapes.

    Those that make the noise are left out, as it must be the same in every precision.
    """
    data = {value for graph in model.graphs() for value in graph.inputs}
    for node in model.graph.all_nodes():
        reads_data = op(node) not in SHAPE_READERS and any(v in data for v in node.inputs)
        if reads_data or op(node) in CONTROL_FLOW or is_noise_lookup(node):
            data.update(node.outputs)
            if not makes_noise(node):
                yield node


def made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    producer = value.producer() if value is not None else None
    return producer if op(producer) == op_type else None


def same_size(one: int | ir.SymbolicDim, other: int | ir.SymbolicDim) -> bool:
    """Two sizes that are both unknown need not be equal."""
    return one == other and (isinstance(one, int) or one.value is not None)


def has_axes_attribute(model: ir.Model, op_type: str) -> bool:
    """For the ops whose `axes` became an input in some opset."""
    return opset(model) < (13 if op_type in ("ReduceSum", "Unsqueeze") else 18)


def reduced_axes(node: ir.Node) -> list[int]:
    """An attribute before opset 18, and an input since. Empty if they are not named."""
    listed = constant(input_at(node, 1))
    return list(node.attributes.get_ints("axes", ()) if listed is None else listed.tolist())


def order(transpose: ir.Node) -> tuple[int, ...]:
    """Empty if it reverses a tensor of unknown rank."""
    rank = len(present_inputs(transpose)[0].shape or ())
    return tuple(transpose.attributes.get_ints("perm", range(rank)[::-1]))


def before_transposes(value: ir.Value, wanted: tuple[int, ...]) -> tuple[ir.Value, tuple[int, ...]]:
    """`value` transposed as `wanted`, as one transposition of an earlier tensor."""
    while (node := made_by(value, "Transpose")) and (own := order(node)):
        value, wanted = present_inputs(node)[0], tuple(own[axis] for axis in wanted)
    return value, wanted


def unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """`value` as another tensor times a number."""
    if node := made_by(value, "Mul") or made_by(value, "Div"):
        others = numbers(node)[::-1] if node.op_type == "Mul" else numbers(node)[1:]
        for source, number in zip(present_inputs(node), others, strict=False):
            if number:
                inner, factor = unscaled(source)
                return inner, factor * (number if node.op_type == "Mul" else 1 / number)
    return value, 1.0

"""Layer normalization that an exporter spelt out, as the one op.

Runtimes keep that op's statistics in FP32. Spelt out, its squares overflow FP16.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor

OPSET = 17


def fuse(model: ir.Model, sparing: Collection[str] = ()) -> None:
    """Leaves alone a normalization that has one of the nodes named in `sparing`."""
    if queries.opset(model) < OPSET:
        return
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if queries.op(node) == "Div":
            _fuse_at(editor, node, sparing)
    editor.finish()


def _mean_of(value: ir.Value | None) -> ir.Value | None:
    """The tensor whose mean over the last axis `value` is."""
    node = queries.made_by(value, "ReduceMean")
    if node is None or not node.attributes.get_int("keepdims", 1):
        return None
    source = queries.present_inputs(node)[0]
    last = len(source.shape) - 1 if source.shape is not None else -1
    return source if queries.reduced_axes(node) in ([-1], [last]) else None


def _squared(value: ir.Value | None) -> ir.Value | None:
    if (power := queries.made_by(value, "Pow")) and queries.scalar(power.inputs[1]) == 2:
        return power.inputs[0]
    product = queries.made_by(value, "Mul")
    return product.inputs[0] if product and product.inputs[0] is product.inputs[1] else None


def _centred(value: ir.Value | None) -> ir.Value | None:
    node = queries.made_by(value, "Sub")
    return node.inputs[0] if node and _mean_of(node.inputs[1]) is node.inputs[0] else None


def _vector_operand(value: ir.Value, op_type: str) -> tuple[ir.Value, ir.Value] | None:
    """If `value` only goes into `op_type` with a constant vector: that vector, and the result."""
    node = queries.sole_consumer(value)
    if node is not None and queries.op(node) == op_type:
        for operand in queries.present_inputs(node):
            array = queries.constant(operand)
            if array is not None and array.ndim == 1 and array.size > 1:
                return operand, node.outputs[0]
    return None


def _between(start: ir.Value, end: ir.Value | None) -> list[ir.Node]:
    node = end.producer() if end is not None and end is not start else None
    return [node, *(n for value in node.inputs for n in _between(start, value))] if node else []


def _fuse_at(editor: Editor, divide: ir.Node, sparing: Collection[str]) -> None:
    source, root = _centred(divide.inputs[0]), queries.made_by(divide.inputs[1], "Sqrt")
    shifted = queries.made_by(root.inputs[0], "Add") if root else None
    if source is None or shifted is None or source.dtype != ir.DataType.FLOAT:
        return
    variance, epsilon = shifted.inputs[0], queries.scalar(shifted.inputs[1])
    if epsilon is None or _centred(_squared(_mean_of(variance))) is not source:
        return
    result, operands = divide.outputs[0], []
    for op_type in ("Mul", "Add"):
        if not (found := _vector_operand(result, op_type)):
            break
        operands.append(found[0])
        result = found[1]
    if any(node.name in sparing for node in _between(source, result)):
        return
    width = operands[0].shape if operands else source.shape
    if width is None or not isinstance(size := width[-1], int):
        return
    # TensorRT 8.6 needs both the scale and the bias.
    for fill in (1, 0)[len(operands) :]:
        operands.append(editor.constant(f"{divide.name}/affine", np.full(size, fill, np.float32)))
    fused = editor.before(divide, "LayerNormalization", source, *operands, axis=-1, epsilon=epsilon)
    editor.supersede(result, fused)

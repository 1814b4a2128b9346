"""GELU as PyTorch spells it before opset 20."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor

_ROUNDING = 1e-3  # the constants may be FP16


def spelt_out(model: ir.Model) -> Iterator[tuple[ir.Value, ir.Node]]:
    """The argument and the last node of each `x * 0.5 * (erf(x / sqrt(2)) + 1)`, in any order."""
    for erf in [node for node in model.graph.all_nodes() if queries.op(node) == "Erf"]:
        argument, scale = queries.unscaled(queries.present_inputs(erf)[0])
        shifted = queries.sole_consumer(erf.outputs[0])
        if argument.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) or shifted is None:
            continue
        adds_one = queries.op(shifted) == "Add" and 1 in map(queries.scalar, shifted.inputs)
        if adds_one and _is(scale, math.sqrt(0.5)) and (last := _product(shifted, argument)):
            yield argument, last


def _product(shifted: ir.Node, argument: ir.Value) -> ir.Node | None:
    """The node where `shifted` has been multiplied by the argument and by a half."""
    value, number, has_argument = shifted.outputs[0], 1.0, False
    while (node := queries.sole_consumer(value)) and queries.op(node) == "Mul":
        other = queries.present_inputs(node)[node.inputs[0] is value]
        source, scale = (other, 1.0) if other is argument else queries.unscaled(other)
        if source is argument and not has_argument:
            number, has_argument = number * scale, True
        elif (constant := queries.scalar(other)) is not None:
            number *= constant
        else:
            return None
        if has_argument and _is(number, 0.5):
            return node
        value = node.outputs[0]
    return None


def _is(found: float, number: float) -> bool:
    return math.isclose(found, number, rel_tol=_ROUNDING)


def fuse(model: ir.Model) -> None:
    """ONNX Runtime would run it as five kernels."""
    editor = Editor(model)
    for argument, last in spelt_out(model):
        model.opset_imports["com.microsoft"] = 1
        fused = editor.before(last, "Gelu", argument, domain="com.microsoft")
        editor.supersede(last.outputs[0], fused)
    editor.finish()


def approximate(model: ir.Model) -> None:
    """In the spelling that TensorRT fuses into the matrix product before it."""
    editor = Editor(model)
    for argument, last in spelt_out(model):
        editor.supersede(last.outputs[0], _by_tanh(editor, argument, last))
    editor.finish()


def _by_tanh(editor: Editor, x: ir.Value, anchor: ir.Node) -> ir.Value:
    assert x.dtype is not None
    dtype = x.dtype

    def step(op_type: str, *operands: ir.Value | float) -> ir.Value:
        name = f"{anchor.name}/number"
        inputs = (
            o if isinstance(o, ir.Value) else editor.constant(name, np.array(o, dtype.numpy()))
            for o in operands
        )
        return editor.before(anchor, op_type, *inputs, dtype=dtype)

    cubic = step("Add", x, step("Mul", step("Pow", x, 3), 0.044715))
    tanh = step("Tanh", step("Mul", cubic, math.sqrt(2 / math.pi)))
    return step("Mul", step("Mul", x, 0.5), step("Add", tanh, 1))

"""GELU as one node, or in its tanh form. PyTorch spells it out before opset 20."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.rewrites.rewrite import Rewrite
from planforge.routes.knob import FIRST_GUESS, QUICK, THOROUGH

# How far a constant of each type may be from the number that it stands for.
_ROUNDING = {ir.DataType.FLOAT: 1e-5, ir.DataType.FLOAT16: 1e-3}
_CONTRIB = "com.microsoft"


class FusedGelu(Rewrite):
    """Make GELU one node instead of five."""

    name, order, domain = "fused_gelu", 90, _CONTRIB
    offers = {"gpu": FIRST_GUESS, "cpu": FIRST_GUESS}

    def rewrite(self, editor: Editor) -> None:
        for argument, last in _spelt_out(editor.model):
            fused = editor.before(last, "Gelu", argument, domain=_CONTRIB)
            editor.supersede(last.outputs[0], fused)


class GeluApproximation(Rewrite):
    """Replace GELU by its tanh form, which is cheaper and fuses into the product before it."""

    name, order, exact = "gelu_approximation", 70, False
    offers = {"compiler": FIRST_GUESS, "gpu": THOROUGH, "cpu": QUICK}

    def rewrite(self, editor: Editor) -> None:
        whole = [
            (queries.present_inputs(node)[0], node)
            for node in editor.model.graph.all_nodes()
            if node.op_type == "Gelu" and node.attributes.get_string("approximate") != "tanh"
        ]
        for argument, last in (*_spelt_out(editor.model), *whole):
            if argument.dtype in _ROUNDING and _CONTRIB in self.dialect.domains:
                fast = editor.before(last, "FastGelu", argument, domain=_CONTRIB)
                editor.supersede(last.outputs[0], fast)
            elif argument.dtype in _ROUNDING:
                editor.supersede(last.outputs[0], _by_tanh(editor, argument, last))


def _spelt_out(model: ir.Model) -> Iterator[tuple[ir.Value, ir.Node]]:
    """The argument and the last node of each `x * 0.5 * (erf(x / sqrt(2)) + 1)`, in any order."""
    for erf in [node for node in model.graph.all_nodes() if queries.op(node) == "Erf"]:
        argument, scale = queries.unscaled(queries.present_inputs(erf)[0])
        shifted = queries.sole_consumer(erf.outputs[0])
        if argument.dtype not in _ROUNDING or shifted is None:
            continue
        adds_one = queries.op(shifted) == "Add" and 1 in queries.numbers(shifted)
        halves = adds_one and _is(scale, math.sqrt(0.5), argument)
        if halves and (last := _product(shifted, argument)):
            yield argument, last


def _product(shifted: ir.Node, argument: ir.Value) -> ir.Node | None:
    """The node where `shifted` has been multiplied by the argument and by a half."""
    value, number, has_argument = shifted.outputs[0], 1.0, False
    while (node := queries.sole_consumer(value)) and queries.op(node) == "Mul":
        other = queries.present_inputs(node)[node.inputs[0] is value]
        source, scale = (other, 1.0) if other is argument else queries.unscaled(other)
        if source is argument and not has_argument:
            number, has_argument = number * scale, True
        elif (constant := queries.numbers(node)[node.inputs[0] is value]) is not None:
            number *= constant
        else:
            return None
        if has_argument and _is(number, 0.5, argument):
            return node
        value = node.outputs[0]
    return None


def _is(found: float, number: float, like: ir.Value) -> bool:
    return math.isclose(found, number, rel_tol=_ROUNDING[like.dtype or ir.DataType.FLOAT])


def _by_tanh(editor: Editor, x: ir.Value, anchor: ir.Node) -> ir.Value:
    """In the spelling that TensorRT fuses."""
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

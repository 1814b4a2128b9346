"""GELU as PyTorch spells it before opset 20, which ONNX Runtime runs as five kernels."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from planforge.graph import walk
from planforge.graph.edit import Editor

_ROUNDING = 1e-3  # the constants may be FP16


def spelt_out(model: ir.Model) -> Iterator[tuple[ir.Value, ir.Node]]:
    """The argument and the last node of each `x * (0.5 * (erf(x / sqrt(2)) + 1))`."""
    for erf in [node for node in model.graph.all_nodes() if walk.op(node) == "Erf"]:
        scaling = walk.present_inputs(erf)[0].producer()
        if scaling is None or walk.op(scaling) != "Div" or not _is(scaling.inputs[1], math.sqrt(2)):
            continue
        argument = walk.present_inputs(scaling)[0]
        shifted = _then(erf, "Add", 1.0)
        halved = shifted and _then(shifted, "Mul", 0.5)
        last = halved and walk.sole_consumer(halved.outputs[0])
        is_float = argument.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
        if last and walk.op(last) == "Mul" and argument in last.inputs and is_float:
            yield argument, last


def fuse(model: ir.Model) -> None:
    editor = Editor(model)
    for argument, last in spelt_out(model):
        model.opset_imports["com.microsoft"] = 1
        fused = editor.before(last, "Gelu", argument, domain="com.microsoft")
        editor.supersede(last.outputs[0], fused)
    editor.finish()


def _is(value: ir.Value | None, number: float) -> bool:
    return math.isclose(walk.scalar(value) or 0, number, rel_tol=_ROUNDING)


def _then(node: ir.Node, op_type: str, number: float) -> ir.Node | None:
    reader = walk.sole_consumer(node.outputs[0])
    fits = reader and walk.op(reader) == op_type and any(_is(v, number) for v in reader.inputs)
    return reader if fits else None

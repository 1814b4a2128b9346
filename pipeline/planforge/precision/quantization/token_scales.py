"""`activations=dynamic`: each call scales each token by its own peak.

With one scale for the tensor, as in DynamicQuantizeLinear, a NaN or an outlier in one row would
spoil all the others.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor

GRID = np.array(1 / 127, np.float32), np.array(128, np.uint8)  # the scale and zero point for ±1
_LEAST_PEAK = 1e-30  # of a token that is all zeros
_FLOAT = ir.DataType.FLOAT


def normalize(editor: Editor, source: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`source` within ±1, and the peaks along its last axis that it was divided by."""

    def op(op_type: str, after: ir.Value, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = editor.node(f"{source.name}/{op_type}", op_type, inputs, _FLOAT, **attributes)
        return editor.after_definition(after, node)

    sizes = op("Abs", source, source)
    if queries.has_axes_attribute(editor.model, "ReduceMax"):
        peaks = op("ReduceMax", sizes, sizes, axes=[-1])
    else:
        last = editor.constant(f"{source.name}/last", np.array([-1]))
        peaks = op("ReduceMax", sizes, sizes, last)
    least = editor.constant(f"{source.name}/least", np.array(_LEAST_PEAK, np.float32))
    peaks = op("Add", peaks, peaks, least)
    return op("Div", peaks, source, peaks), peaks


def restore(editor: Editor, product: ir.Node, peaks: ir.Value) -> None:
    """Scales the result of a product of normalized tokens back. A Gemm's bias must come after."""
    copy = editor.before(
        product, product.op_type, *product.inputs[:2], dtype=_FLOAT, **product.attributes
    )
    result = editor.before(product, "Mul", copy, peaks, dtype=_FLOAT)
    if (bias := queries.input_at(product, 2)) is not None:
        result = editor.before(product, "Add", result, bias, dtype=_FLOAT)
    editor.supersede(product.outputs[0], result)
    heir = copy.producer()
    assert heir is not None
    heir.name, product.name = product.name, heir.name  # its work is counted by name

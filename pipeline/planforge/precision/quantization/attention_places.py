"""Attention, arranged as TensorRT wants it around its quantizers.

Nothing may come between a quantizer and its product, or between the softmax and its quantizer.
"""

import math

import numpy as np
import onnx_ir as ir

from planforge.graph import attention, queries
from planforge.graph.attention import Attention
from planforge.graph.edit import Editor
from planforge.precision.halves.masks import MASK_VALUE

# A node, the input to quantize, the calibrated tensor with its values, and a factor on those.
Place = tuple[ir.Node, int, str, float]


def prepare(editor: Editor, found: Attention, scale_first: bool) -> list[Place]:
    """FP8 wants the scores' scale on the queries, and INT8 wants it after their product."""
    seen = [queries.name_of(attention.untransposed(value)[0]) for value in found.operands]
    attention.transpose_once(editor, found)
    found = attention.add_the_mask(editor, found, MASK_VALUE / 4)
    if attention.needs_guard(found):
        _make_finite(editor, found.mask)
    if not attention.needs_guard(found):
        found.mixing.replace_input_with(0, found.softmax.outputs[0])
    scale = found.scale
    _move_scale(editor, found, scale_first)
    return [
        (found.product, 0, seen[0], abs(scale) if scale_first else 1),
        (found.product, 1, seen[1], 1),
        (found.mixing, 0, queries.name_of(found.softmax.outputs[0]), 1),
        (found.mixing, 1, seen[2], 1),
    ]


def _make_finite(editor: Editor, mask: ir.Value | None) -> None:
    """A token that may attend to none then gets a mean of the values, as in eager attention."""
    if (where := queries.made_by(mask, "Where")) is not None:
        for slot, side in enumerate(queries.present_inputs(where)):
            if queries.scalar(side) == -math.inf:
                finite = np.full_like(np.asarray(queries.constant(side)), MASK_VALUE)
                where.replace_input_with(slot, editor.constant(f"{side.name}/finite", finite))


def _move_scale(editor: Editor, found: Attention, scale_first: bool) -> None:
    product, scale, (query, keys, _) = found.product, found.scale, found.operands
    reader, scores = found.masking or found.softmax, product.outputs[0]

    def apply(op_type: str, value: ir.Value, number: float, anchor: ir.Node) -> ir.Value:
        operand = editor.constant(f"{product.name}/scale", np.array(number, np.float32))
        return editor.before(anchor, op_type, value, operand, dtype=value.dtype, shape=value.shape)

    if scale != 1 and scale_first:
        query = apply("Mul", query, scale, product)
    elif scale != 1:
        scores = apply("Div", scores, 1 / scale, reader)
    product.replace_input_with(0, query)
    product.replace_input_with(1, keys)
    reader.replace_input_with(list(reader.inputs).index(found.scaled), scores)

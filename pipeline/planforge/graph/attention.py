"""Attention as exporters spell it, and the plain spelling that compilers fuse."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from planforge.graph import bounds, queries
from planforge.graph.edit import Editor

_SAME = (0, 1, 2, 3)
_FP16_ROOM = 5e4  # added to the least FP16 number, a score of -16 already overflows
# At or below these, writing a number over a score and adding it to the score differ by rounding.
_SWAMPING = {ir.DataType.FLOAT16: -4e4}


@dataclass(frozen=True)
class Attention:
    product: ir.Node  # of queries and keys
    scaled: ir.Value  # the scores before any mask
    masking: ir.Node | None  # an Add, or a Where that writes over scores
    softmax: ir.Node
    mixing: ir.Node  # the product with the values

    @property
    def operands(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Queries, transposed keys and values, before any scale. Each is [batch, heads, _, _]."""
        query, keys = (queries.unscaled(v)[0] for v in queries.present_inputs(self.product))
        return query, keys, queries.present_inputs(self.mixing)[1]

    @property
    def scale(self) -> float:
        scaled = (self.scaled, *queries.present_inputs(self.product))
        return math.prod(queries.unscaled(value)[1] for value in scaled)

    @property
    def mask(self) -> ir.Value | None:
        """What is added to the scores."""
        if self.masking is None or queries.op(self.masking) != "Add":
            return None
        return self.masking.inputs[self.masking.inputs[0] is self.scaled]

    @property
    def is_guarded(self) -> bool:
        return self.mixing.inputs[0] is not self.softmax.outputs[0]

    @property
    def result(self) -> ir.Value:
        """Once its heads are joined again."""
        value = self.mixing.outputs[0]
        while (node := queries.sole_consumer(value)) and node.op_type in ("Reshape", "Transpose"):
            value = node.outputs[0]
        return value

    @property
    def nodes(self) -> tuple[ir.Node, ...]:
        return self.product, self.softmax, self.mixing


def find(model: ir.Model) -> Iterator[Attention]:
    for node in list(model.graph.all_nodes()):
        if queries.op(node) == "Softmax" and (found := _at(node)):
            yield found


def _at(softmax: ir.Node) -> Attention | None:
    scores, mixing = queries.present_inputs(softmax)[0], mixing_product(softmax.outputs[0])
    if mixing is None or softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return None
    masking = queries.made_by(scores, "Add") or queries.made_by(scores, "Where")
    for scaled in queries.present_inputs(masking)[-2:] if masking else [scores]:
        product = queries.made_by(queries.unscaled(scaled)[0], "MatMul")
        if product and leads_only_to(product, softmax):
            found = Attention(product, scaled, masking, softmax, mixing)
            return found if all(len(v.shape or ()) == 4 for v in found.operands) else None
    return None


def leads_only_to(start: ir.Node | None, end: ir.Node) -> bool:
    while start is not None and start is not end:
        start = queries.sole_consumer(start.outputs[0])
    return start is end


def mixing_product(weights: ir.Value) -> ir.Node | None:
    """The product of a softmax's result with the values."""
    weights = nan_guard(weights) or weights
    node = queries.sole_consumer(weights)
    return node if node and queries.op(node) == "MatMul" and node.inputs[0] is weights else None


def nan_guard(weights: ir.Value) -> ir.Value | None:
    """`weights` once PyTorch has zeroed the NaNs of rows that are all minus infinity."""
    for guard in queries.consumers(weights):
        test = queries.made_by(guard.inputs[0], "IsNaN") if queries.op(guard) == "Where" else None
        widened = queries.made_by(test.inputs[0], "Cast") if test else None
        if test and (widened or test).inputs[0] is weights is guard.inputs[2]:
            return guard.outputs[0] if queries.numbers(guard)[1] == 0 else None
    return None


def leaves_finite(mask: ir.Value, known: bounds.Analysis) -> bool:
    """Whether a score stays finite once masked, so that no row of the softmax is NaN."""
    limit = _FP16_ROOM if mask.dtype == ir.DataType.FLOAT16 else math.inf
    return all(abs(end) < limit for end in known.of(mask))


def zero_nans(editor: Editor, anchor: ir.Node, result: ir.Value) -> ir.Value:
    """A row of NaN weights makes a row of NaN results, so the guard can follow the product."""
    assert result.dtype is not None
    undefined = editor.before(anchor, "IsNaN", result, dtype=ir.DataType.BOOL)
    zero = editor.constant("zero", np.zeros((), result.dtype.numpy()))
    return editor.before(anchor, "Where", undefined, zero, result, dtype=result.dtype)


def untransposed(
    value: ir.Value, order: tuple[int, ...] = _SAME
) -> tuple[ir.Value, tuple[int, ...]]:
    """Like `queries.before_transposes`, and it sees through PyTorch's way of turning the keys."""
    value, order = queries.before_transposes(value, order)
    while (inner := _last_two_swapped(value)) is not None:
        value, order = queries.before_transposes(inner, tuple((0, 1, 3, 2)[axis] for axis in order))
    return value, order


def _last_two_swapped(value: ir.Value) -> ir.Value | None:
    """PyTorch's own attention transposes the keys with their batch and heads merged."""
    outer = queries.made_by(value, "Reshape")
    turn = queries.made_by(outer.inputs[0], "Transpose") if outer else None
    inner = queries.made_by(turn.inputs[0], "Reshape") if turn else None
    if turn is None or inner is None or queries.order(turn) != (0, 2, 1):
        return None
    source = queries.present_inputs(inner)[0]
    before, merged, after = source.shape, inner.outputs[0].shape, value.shape
    if before is None or merged is None or after is None or not len(before) == len(after) == 4:
        return None
    pairs = zip(
        (*merged[1:], *after[1:]), (*before[2:], before[1], before[3], before[2]), strict=True
    )
    return source if all(queries.same_size(*pair) for pair in pairs) else None


def transpose_once(editor: Editor, attention: Attention) -> None:
    for operand in attention.operands:
        (source, order), node = untransposed(operand), operand.producer()
        if node is not None and source is not operand and source is not node.inputs[0]:
            editor.supersede(operand, editor.before(node, "Transpose", source, perm=list(order)))


def add_the_mask(editor: Editor, attention: Attention, swamping: float | None = None) -> Attention:
    """Where a number no higher than `swamping` is written over scores, adds it instead."""
    where, scaled = attention.masking, attention.scaled
    if where is None or queries.op(where) != "Where" or scaled.dtype is None:
        return attention
    test, *sides = queries.present_inputs(where)
    fill = queries.scalar(sides[sides[0] is scaled])
    if fill is None or fill > (swamping or _SWAMPING.get(scaled.dtype, -1e30)):
        return attention
    zero = editor.constant("zero", np.zeros((), scaled.dtype.numpy()))
    sides = [zero if side is scaled else side for side in sides]
    mask = editor.before(where, "Where", test, *sides, dtype=scaled.dtype)
    added = editor.before(where, "Add", scaled, mask)
    editor.supersede(where.outputs[0], added)
    assert where.graph is not None
    where.graph.remove(where, safe=True)
    return Attention(attention.product, scaled, added.producer(), *attention.nodes[1:])


def needs_guard(attention: Attention) -> bool:
    """Whether its guard against NaN can ever act."""
    if not attention.is_guarded or attention.masking is None:
        return False
    return attention.mask is None or not leaves_finite(attention.mask, bounds.Analysis())

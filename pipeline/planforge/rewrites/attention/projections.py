"""The linear layers that make attention's queries, keys and values."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from planforge.graph import attention, queries
from planforge.io.frames import Array

SWAP_HEADS = (0, 2, 1, 3)  # [batch, heads, sequence, width] <-> [batch, sequence, heads, width]
ORDERS = (SWAP_HEADS, (0, 3, 1, 2), SWAP_HEADS)  # for `behind`: of queries, transposed keys, values
_BY_HEAD = (2, 0, 3, 1, 4)  # [batch, sequence, 3, heads, width] -> [3, batch, heads, ...]


@dataclass(frozen=True)
class Projection:
    source: ir.Value  # [batch, sequence, features]
    weights: Array
    bias: Array
    adding: ir.Node | None  # the bias, unless one layer makes all three


def behind(value: ir.Value, order: tuple[int, ...], heads: int) -> Projection | None:
    """`order` transposes `value` into [batch, sequence, heads, width]."""
    value, order = attention.untransposed(value, order)
    if order == (0, 1, 2, 3):
        return _linear(value, (heads,), 0)
    if order == SWAP_HEADS and (picked := _picked(value)):  # one layer makes all three
        turn = queries.made_by(picked[0], "Transpose")
        if turn and queries.order(turn) == _BY_HEAD:
            return _linear(queries.present_inputs(turn)[0], (3, heads), picked[1])
    return None


def _picked(value: ir.Value) -> tuple[ir.Value, int] | None:
    """The tensor and the index, if `value` is `tensor[index]`."""
    if gather := queries.made_by(value, "Gather"):
        index = queries.scalar(gather.inputs[1]) if not gather.attributes.get_int("axis") else None
        return None if index is None else (queries.present_inputs(gather)[0], int(index))
    squeeze = queries.made_by(value, "Squeeze")
    if squeeze is None or queries.scalar(queries.input_at(squeeze, 1)) != 0:
        return None
    part = queries.present_inputs(squeeze)[0]
    if (split := queries.made_by(part, "Split")) and not split.attributes.get_int("axis"):
        even = all(one.shape is not None and one.shape[0] == 1 for one in split.outputs)
        return (queries.present_inputs(split)[0], list(split.outputs).index(part)) if even else None
    if (cut := queries.made_by(part, "Slice")) and queries.scalar(queries.input_at(cut, 3)) == 0:
        start = queries.scalar(cut.inputs[1])
        return None if start is None else (queries.present_inputs(cut)[0], int(start))
    return None


def _linear(split: ir.Value, groups: tuple[int, ...], index: int) -> Projection | None:
    """`split` is [batch, sequence, *groups, width]. Of three parts, `index` picks one."""
    reshape, bias = queries.made_by(split, "Reshape"), None
    result = reshape.inputs[0] if reshape else None
    if added := queries.made_by(result, "Add"):
        result, given = sorted(
            queries.present_inputs(added), key=lambda v: v.const_value is not None
        )
        if (bias := queries.constant(given)) is None:
            return None
    product = queries.made_by(result, "MatMul")
    weights = queries.constant(product.inputs[1]) if product else None
    if product is None or weights is None or weights.ndim != 2:
        return None
    source, width = queries.present_inputs(product)[0], weights.shape[1]
    bias = np.zeros(width, weights.dtype) if bias is None else bias
    if bias.shape != (width,) or not _splits_features(source.shape, split.shape, groups, width):
        return None
    parts = 3 if len(groups) > 1 else 1
    if not -parts <= index < parts:
        return None
    own = np.split(weights, parts, 1)[index], np.split(bias, parts)[index]
    return Projection(source, *own, added if parts == 1 else None)


def _splits_features(
    before: ir.Shape | None, after: ir.Shape | None, groups: tuple[int, ...], width: int
) -> bool:
    if before is None or after is None or len(before) != 3:
        return False
    # With the features all there, one leading size that stays the same settles the other.
    keeps_rows = any(map(queries.same_size, before[:2], after[:2]))
    return keeps_rows and after[2:] == (*groups, width / np.prod(groups))

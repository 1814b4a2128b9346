from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from planforge.graph import attention, bounds, queries
from planforge.graph.edit import Editor
from planforge.graph.sizes import Sizes
from planforge.rewrites.attention import projections
from planforge.rewrites.attention.projections import ORDERS, SWAP_HEADS
from planforge.rewrites.rewrite import Rewrite
from planforge.routes.knob import ON_OFF, Offer

_DOMAIN = "com.microsoft"
_Masks = dict[object, ir.Value]  # at their full size, for the layers that can share them


class FusedAttention(Rewrite):
    """Make attention one node. `packed` takes in self-attention's three projections too."""

    name, order, values, needs = "fused_attention", 80, (*ON_OFF, "packed"), ("attention",)
    offers = {"gpu": Offer(values, first="packed"), "cpu": Offer(ON_OFF, values)}
    domain, lowest_opset = _DOMAIN, 17

    def rewrite(self, editor: Editor) -> None:
        masks, sizes = _Masks(), Sizes(editor.model)
        for node in list(editor.model.graph.all_nodes()):
            if queries.op(node) == "Softmax":
                _fuse_at(editor, node, self.value == "packed", masks, sizes)
        common.TopologicalSortPass()(editor.model)  # a shared mask was placed for the first layer


def _scores(value: ir.Value) -> tuple[ir.Node, float, ir.Value | None] | None:
    """The product of queries and keys, its scale, and the mask that is added to it."""
    added = value.producer()
    terms = queries.present_inputs(added) if added and queries.op(added) == "Add" else None
    for term, mask in [terms, terms[::-1]] if terms else [(value, None)]:
        product, factor = queries.unscaled(term)
        if (node := product.producer()) and queries.op(node) == "MatMul":
            return node, factor, mask
    return None


def _heads(sizes: Sizes, *tensors: ir.Value) -> int | None:
    """None unless all have one batch size and one number of heads: the fused ops broadcast none."""
    leading = {tuple(shape[:2]) if len(shape) == 4 else () for shape in map(sizes.of, tensors)}
    heads = [*(leading.pop()[1] or {1})] if len(leading) == 1 and () not in leading else [None]
    return heads[0] if isinstance(heads[0], int) else None


def _fuse_at(editor: Editor, softmax: ir.Node, packed: bool, masks: _Masks, sizes: Sizes) -> None:
    found = _scores(queries.present_inputs(softmax)[0])
    mixing = attention.mixing_product(softmax.outputs[0])
    if found is None or mixing is None or softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return
    product, scale, mask = found
    (query, query_scale), (key, key_scale) = map(queries.unscaled, queries.present_inputs(product))
    value, dtype = queries.present_inputs(mixing)[1], query.dtype
    heads = _heads(sizes, query, key, value)
    if dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) or heads is None:
        return
    if mask is not None and not sizes.covers(product.outputs[0], mask):
        return

    def reshape(tensor: ir.Value, *shape: int) -> ir.Value:
        return editor.before(
            mixing, "Reshape", tensor, editor.constant("heads", np.array(shape)), dtype=dtype
        )

    orders = tuple(zip((query, key, value), ORDERS, strict=True))
    if packed and (inputs := _packed_inputs(editor, mixing, orders, heads)):
        op_type, sequences = "Attention", [inputs[0]] * 2
    else:
        inputs = [reshape(_transposed(editor, mixing, *pair), 0, 0, -1) for pair in orders]
        op_type, sequences = "MultiHeadAttention", inputs[:2]
    if mask is not None:
        length = query.shape[2] if query.shape else None
        shared = op_type == "Attention" and length != ir.SymbolicDim(None)
        use = (mask, mixing.graph, length) if shared else mixing
        if use not in masks:
            masks[use] = _at_full_size(editor, mixing, mask, sequences)
        inputs += [None, None, masks[use]]
    attributes = {"num_heads": heads, "scale": float(scale * query_scale * key_scale)}
    fused = editor.before(mixing, op_type, *inputs, dtype=dtype, domain=_DOMAIN, **attributes)
    guarded = mixing.inputs[0] is not softmax.outputs[0]
    if guarded and mask is not None and not attention.leaves_finite(mask, bounds.Analysis()):
        fused = attention.zero_nans(editor, mixing, fused)
    result, split = mixing.outputs[0], reshape(fused, 0, 0, heads, -1)
    after = queries.sole_consumer(result)
    if after and queries.op(after) == "Transpose" and queries.order(after) == SWAP_HEADS:
        editor.supersede(after.outputs[0], split)
    else:
        editor.supersede(result, _transposed(editor, mixing, split, SWAP_HEADS))


def _transposed(
    editor: Editor, anchor: ir.Node, value: ir.Value, order: tuple[int, ...]
) -> ir.Value:
    """Merges with the transposes that made `value`, which usually cancels them all."""
    value, order = queries.before_transposes(value, order)
    if order == (0, 1, 2, 3):
        return value
    return editor.before(anchor, "Transpose", value, dtype=value.dtype, perm=list(order))


def _packed_inputs(
    editor: Editor, anchor: ir.Node, orders: Sequence[tuple[ir.Value, tuple[int, ...]]], heads: int
) -> list[ir.Value | None]:
    """Empty unless three layers of one size read the same tensor."""
    found = list(filter(None, (projections.behind(*pair, heads) for pair in orders)))
    if len(found) < 3 or len({(one.source, one.weights.shape) for one in found}) > 1:
        return []
    weights, bias = (
        np.hstack([one.weights for one in found]),
        np.hstack([one.bias for one in found]),
    )
    constants = (editor.constant(f"{anchor.name}/packed", array) for array in (weights, bias))
    return [found[0].source, *constants]


def _at_full_size(
    editor: Editor, anchor: ir.Node, mask: ir.Value, sequences: Sequence[ir.Value | None]
) -> ir.Value:
    """The fused ops broadcast a mask over batches and heads only."""
    lengths = [editor.before(anchor, "Shape", tensor, start=1, end=2) for tensor in sequences]
    ones = editor.constant("ones", np.array([1, 1]))
    size = editor.before(anchor, "Concat", ones, *lengths, axis=0)
    return editor.before(anchor, "Expand", mask, size, dtype=mask.dtype)

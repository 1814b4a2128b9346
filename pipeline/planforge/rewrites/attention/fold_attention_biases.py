import numpy as np

from planforge.graph import attention, queries
from planforge.graph.attention import Attention
from planforge.graph.edit import Editor
from planforge.io.frames import Array
from planforge.rewrites.attention import projections
from planforge.rewrites.attention.projections import ORDERS, SWAP_HEADS
from planforge.rewrites.rewrite import Rewrite
from planforge.rewrites.shapes.lean_shapes import LeanShapes
from planforge.routes.knob import FIRST_GUESS


class FoldAttentionBiases(Rewrite):
    """Where the projections have several inputs, drop the keys' bias and add the values' later.

    The first shifts all scores of a query alike. The second passes through weights that sum to one.
    Each is a kernel of its own there, as `fused_attention=packed` cannot take the projections in.
    """

    name, order, offers = "fold_attention_biases", 23, dict.fromkeys(("gpu",), FIRST_GUESS)
    helped_by = (LeanShapes,)  # it finds the number of heads

    def rewrite(self, editor: Editor) -> None:
        for found in attention.find(editor.model):
            shape = found.operands[2].shape
            if shape and isinstance(heads := shape[1], int):
                _fold(editor, found, heads)


def _fold(editor: Editor, found: Attention, heads: int) -> None:
    layers = [projections.behind(*one, heads) for one in zip(found.operands, ORDERS, strict=True)]
    if len({layer and layer.source for layer in layers}) == 1:
        return
    _, keys, values = layers
    writes_over_scores = found.masking is not None and found.mask is None
    if keys and attention.leads_only_to(keys.adding, found.product) and not writes_over_scores:
        _skip(keys)
    has_own_bias = values and attention.leads_only_to(values.adding, found.mixing)
    if values and has_own_bias and _sums_to_one(found) and _add_later(editor, found, values.bias):
        _skip(values)


def _sums_to_one(found: Attention) -> bool:
    """A row of weights does not if it is zeroed, or empty, as one of a varying length may be."""
    shape = found.operands[2].shape
    length = shape[2] if shape else None
    return isinstance(length, int) and length > 0 and not attention.needs_guard(found)


def _skip(layer: projections.Projection) -> None:
    assert layer.adding is not None
    product = next(v for v in queries.present_inputs(layer.adding) if queries.constant(v) is None)
    layer.adding.outputs[0].replace_all_uses_with(product)


def _add_later(editor: Editor, found: Attention, bias: Array) -> bool:
    """To the bias of the layer that alone reads the result, if there is one."""
    value, steps = found.mixing.outputs[0], []
    for op_type in ("Transpose", "Reshape", "MatMul", "Add"):
        if (node := queries.sole_consumer(value)) is None or queries.op(node) != op_type:
            return False
        steps.append(node)
        value = node.outputs[0]
    turn, _, product, added = steps
    slot = int(added.inputs[0] is product.outputs[0])
    weights, own = queries.constant(product.inputs[1]), queries.constant(added.inputs[slot])
    if weights is None or own is None or queries.order(turn) != SWAP_HEADS:
        return False
    # Rows of the full width can only be whole tokens, however the reshape arranges them.
    if weights.shape != (len(bias), *own.shape[-1:]):
        return False
    with np.errstate(over="ignore"):
        both = np.asarray(own + bias.astype(np.float64) @ weights.astype(np.float64), own.dtype)
    if fits := bool(np.isfinite(both).all()):
        added.replace_input_with(slot, editor.constant(f"{added.name}/bias", both))
    return fits

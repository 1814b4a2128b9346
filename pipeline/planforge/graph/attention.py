"""Attention as PyTorch and timm export it, rewritten into ONNX Runtime's fused op."""

import numpy as np
import onnx_ir as ir

from planforge.graph import cleanup, walk
from planforge.graph.edit import Editor

_DOMAIN = "com.microsoft"
_SWAP_HEADS = (0, 2, 1, 3)  # [batch, heads, sequence, width] <-> [batch, sequence, heads, width]


def fuse(model: ir.Model) -> None:
    cleanup.infer_types(model)
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if walk.op(node) == "Softmax":
            _fuse_at(editor, node)
    editor.finish()


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """`value` as another tensor times a number."""
    node = value.producer()
    if node is not None and walk.op(node) in ("Mul", "Div"):
        for source, other in zip(
            node.inputs,
            node.inputs[::-1] if node.op_type == "Mul" else node.inputs[1:],
            strict=False,
        ):
            if source is not None and (number := walk.scalar(other)):
                inner, factor = _unscaled(source)
                return inner, factor * (number if node.op_type == "Mul" else 1 / number)
    return value, 1.0


def _scores(value: ir.Value) -> tuple[ir.Node, float, ir.Value | None] | None:
    """The product of queries and keys, its scale, and the mask that is added to it."""
    added = value.producer()
    terms = walk.present_inputs(added) if added and walk.op(added) == "Add" else None
    for term, mask in [terms, terms[::-1]] if terms else [(value, None)]:
        product, factor = _unscaled(term)
        if (node := product.producer()) and walk.op(node) == "MatMul":
            return node, factor, mask
    return None


def _mixing(weights: ir.Value) -> ir.Node | None:
    """The product with the values. PyTorch may first zero the NaNs of fully masked rows."""
    readers = walk.consumers(weights)
    if sorted(map(walk.op, readers)) == ["IsNaN", "Where"]:
        weights = next(node for node in readers if node.op_type == "Where").outputs[0]
    node = walk.sole_consumer(weights)
    return node if node and walk.op(node) == "MatMul" and node.inputs[0] is weights else None


def _fuse_at(editor: Editor, softmax: ir.Node) -> None:
    found, mixing = _scores(walk.present_inputs(softmax)[0]), _mixing(softmax.outputs[0])
    if found is None or mixing is None or softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return
    product, scale, mask = found
    (query, query_scale), (key, key_scale) = map(_unscaled, walk.present_inputs(product))
    value, dtype = walk.present_inputs(mixing)[1], query.dtype
    shapes = [tensor.shape for tensor in (query, key, value)]
    if dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) or any(
        s is None or len(s) != 4 for s in shapes
    ):
        return
    known = {shape[1] for shape in shapes if shape is not None and isinstance(shape[1], int)}
    if len(known) != 1:  # unknown, or keys that are shared between heads
        return
    heads = known.pop()

    def reshape(tensor: ir.Value, *sizes: int) -> ir.Value:
        return editor.before(
            mixing, "Reshape", tensor, editor.constant("heads", np.array(sizes)), dtype=dtype
        )

    orders = ((query, _SWAP_HEADS), (key, (0, 3, 1, 2)), (value, _SWAP_HEADS))
    inputs: list[ir.Value | None] = [
        reshape(_transposed(editor, mixing, *pair), 0, 0, -1) for pair in orders
    ]
    if mask is not None:  # the op broadcasts a mask over batches and heads only
        lengths = [editor.before(mixing, "Shape", tensor, start=1, end=2) for tensor in inputs[:2]]
        size = editor.before(
            mixing, "Concat", editor.constant("ones", np.array([1, 1])), *lengths, axis=0
        )
        inputs += [None, None, editor.before(mixing, "Expand", mask, size, dtype=dtype)]
    editor.model.opset_imports[_DOMAIN] = 1
    attributes = {"num_heads": heads, "scale": float(scale * query_scale * key_scale)}
    fused = editor.before(
        mixing, "MultiHeadAttention", *inputs, dtype=dtype, domain=_DOMAIN, **attributes
    )
    result, split = mixing.outputs[0], reshape(fused, 0, 0, heads, -1)
    after = walk.sole_consumer(result)
    if after and walk.op(after) == "Transpose" and _order(after) == _SWAP_HEADS:
        editor.supersede(after.outputs[0], split)
    else:
        editor.supersede(result, _transposed(editor, mixing, split, _SWAP_HEADS))


def _order(transpose: ir.Node) -> tuple[int, ...]:
    return tuple(transpose.attributes.get_ints("perm", (3, 2, 1, 0)))


def _transposed(
    editor: Editor, anchor: ir.Node, value: ir.Value, order: tuple[int, ...]
) -> ir.Value:
    """Merges with the transposes that made `value`, which usually cancels them all."""
    while (node := value.producer()) and walk.op(node) == "Transpose":
        value, order = walk.present_inputs(node)[0], tuple(_order(node)[axis] for axis in order)
    if order == (0, 1, 2, 3):
        return value
    return editor.before(anchor, "Transpose", value, dtype=value.dtype, perm=list(order))

"""Constant scales and shifts of a convolution's channels, moved into its weights and bias."""

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.io.frames import Array


def fold(editor: Editor) -> bool:
    """Each result keeps the name and the values of the last node that it took in."""
    convs = [node for node in editor.model.graph.all_nodes() if queries.op(node) == "Conv"]
    return sum(_fold_into(editor, conv) for conv in convs) > 0


def _fold_into(editor: Editor, conv: ir.Node) -> bool:
    weights, given = queries.constant(conv.inputs[1]), queries.input_at(conv, 2)
    if weights is None or (given is not None and queries.constant(given) is None):
        return False
    gain, folded, last = np.ones(len(weights)), list[ir.Node](), conv.outputs[0]
    bias = np.zeros(len(weights)) if given is None else np.asarray(queries.constant(given))
    while found := _by_channel(last, len(weights), weights.ndim):
        node, numbers = found
        if node.op_type in ("Mul", "Div"):
            numbers = numbers if node.op_type == "Mul" else 1 / numbers
            gain, bias = gain * numbers, bias * numbers
        else:
            bias = bias + numbers if node.op_type == "Add" else bias - numbers
        folded.append(node)
        last = node.outputs[0]
    if not folded:
        return False
    scaled = weights * gain.reshape(-1, *[1] * (weights.ndim - 1))
    conv.resize_inputs(3)
    for slot, (part, array) in enumerate({"weights": scaled, "bias": bias}.items(), 1):
        stored = editor.constant(f"{conv.name}/folded_{part}", array.astype(weights.dtype))
        conv.replace_input_with(slot, stored)
    editor.supersede(last, conv.outputs[0])
    return True


def _by_channel(value: ir.Value, channels: int, rank: int) -> tuple[ir.Node, Array] | None:
    """The only reader of `value` and its constant, if that has one number for each channel."""
    node = queries.sole_consumer(value)
    if node is None or queries.op(node) not in ("Add", "Div", "Mul", "Sub"):
        return None
    is_first = node.inputs[0] is value
    numbers = queries.constant(node.inputs[int(is_first)])
    if numbers is None or numbers.ndim > rank or not (is_first or node.op_type in ("Add", "Mul")):
        return None
    shape = (1,) * (rank - numbers.ndim) + numbers.shape
    usable = np.isfinite(numbers).all() and (node.op_type != "Div" or numbers.all())
    fits = numbers.size == shape[1] and shape[1] in (1, channels)
    return (node, numbers.reshape(-1).astype(np.float64)) if usable and fits else None

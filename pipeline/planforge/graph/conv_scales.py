"""Constant scales and shifts of a convolution's channels, moved into its weights and bias."""

import numpy as np
import onnx_ir as ir

from planforge.graph import channel_scales, queries
from planforge.graph.edit import Editor


def fold(editor: Editor) -> bool:
    """Each result keeps the name and the values of the last node that it took in."""
    convs = [node for node in editor.model.graph.all_nodes() if queries.op(node) == "Conv"]
    return sum(_fold_into(editor, conv) for conv in convs) > 0


def _fold_into(editor: Editor, conv: ir.Node) -> bool:
    weights, given = queries.constant(conv.inputs[1]), queries.input_at(conv, 2)
    if weights is None or (given is not None and queries.constant(given) is None):
        return False
    found = channel_scales.following(conv.outputs[0], len(weights), 1, weights.ndim)
    if found.result is conv.outputs[0]:
        return False
    bias = found.shift + (0 if given is None else found.gain * np.asarray(queries.constant(given)))
    scaled = weights * found.gain.reshape(-1, *[1] * (weights.ndim - 1))
    conv.resize_inputs(3)
    for slot, (part, array) in enumerate({"weights": scaled, "bias": bias}.items(), 1):
        stored = editor.constant(f"{conv.name}/folded_{part}", array.astype(weights.dtype))
        conv.replace_input_with(slot, stored)
    editor.supersede(found.result, conv.outputs[0])
    return True

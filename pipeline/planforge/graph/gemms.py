"""Storing a Gemm's weights the way that they are multiplied."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor

_MARK = "/untransposed"


def untranspose(model: ir.Model) -> bool:
    """Whether there was a Gemm to change."""
    editor, changed = Editor(model), False
    for node in model.graph.all_nodes():
        if queries.op(node) != "Gemm" or not node.attributes.get_int("transB", 0):
            continue
        if (weights := queries.constant(node.inputs[1])) is not None:
            name = queries.name_of(queries.present_inputs(node)[1]) + _MARK
            node.replace_input_with(1, editor.constant(name, np.ascontiguousarray(weights.T)))
            del node.attributes["transB"]
            changed = True
    if changed:
        editor.finish()
    return changed


def were_untransposed(weight_names: Iterable[str]) -> bool:
    return any(_MARK in name for name in weight_names)

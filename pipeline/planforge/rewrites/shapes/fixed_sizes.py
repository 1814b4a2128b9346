"""The fixed sizes of tensors with a dynamic batch, and what is computed from them, as constants.

Inference loses a whole shape at a Slice or Pad by such a number, like half the width of a head.
"""

import contextlib
import math

import numpy as np
import onnx_ir as ir

from planforge.backends.protocol import Refused
from planforge.graph import declared_shapes, queries
from planforge.graph.edit import Editor
from planforge.graph.evaluation import evaluate
from planforge.graph.input_sizes import InputSizes, number
from planforge.io.frames import Array

_MOST_ROUNDS = 32  # a shape that is found may hold the next fixed size
_MOST_ELEMENTS = 64
# Both ONNX's reference and the runtimes compute these exactly.
_ON_SIZES = frozenset(
    "Add Cast Ceil Concat ConstantOfShape Div Equal Floor Gather Max Min Mod Mul Neg Reshape "
    "Slice Sqrt Squeeze Sub Transpose Unsqueeze Where".split()
)


def store(editor: Editor) -> InputSizes:
    """Returns the sizes of the graph that is left."""
    model, stored = editor.model, set[ir.Value]()
    for _ in range(_MOST_ROUNDS):
        declared_shapes.infer_afresh(model)
        sizes, count = InputSizes(model), len(stored)
        for node in model.graph:
            if (array := _value(node, sizes, stored, queries.opset(model))) is not None:
                stored.add(constant := editor.constant(f"{node.name}/sizes", array))
                node.outputs[0].replace_all_uses_with(constant)
        if len(stored) == count:
            return sizes
        editor.finish()
    return InputSizes(model)


def _value(node: ir.Node, sizes: InputSizes, stored: set[ir.Value], opset: int) -> Array | None:
    result, inputs = node.outputs[0], queries.present_inputs(node)
    shape = result.shape
    if shape is None or not shape.is_static() or result.is_graph_output():
        return None
    if (count := math.prod(shape.numpy())) > _MOST_ELEMENTS:
        return None
    if queries.op(node) in ("Gather", "Shape", "Slice"):
        numbers = [None if size is None else number(size) for size in sizes.held(result)]
        if 0 < count == len(numbers) and all(numbers):
            return np.array(numbers, np.int64).reshape(shape.numpy())
    # Weights are left as they are, for a refit to find them.
    is_sizes = stored.intersection(inputs) or all(v.dtype == ir.DataType.INT64 for v in inputs)
    if queries.op(node) not in _ON_SIZES or not is_sizes or result.dtype is None:
        return None
    feed = {queries.name_of(value): queries.constant(value) for value in inputs}
    if all(array is not None for array in feed.values()):
        with contextlib.suppress(Refused):
            array = evaluate(node, feed, opset)
            return array if array.shape == shape.numpy() else None
    return None

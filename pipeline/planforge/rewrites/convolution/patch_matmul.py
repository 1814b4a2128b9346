"""A vision transformer's patch embedding, as a matrix product.

As a convolution it has three channels and a huge kernel, which no library has fast code for.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor

_MOST_CHANNELS = 7


@dataclass(frozen=True)
class Embedding:
    conv: ir.Node
    tokens: ir.Value  # [batch, patches, width]
    rows: int
    columns: int


def find(model: ir.Model) -> Iterator[Embedding]:
    for conv in [node for node in model.graph if queries.op(node) == "Conv"]:
        grid, flat = _grid(conv), queries.sole_consumer(conv.outputs[0])
        turn = (
            queries.sole_consumer(flat.outputs[0])
            if flat and queries.op(flat) == "Reshape"
            else None
        )
        if not (
            grid and turn and queries.op(turn) == "Transpose" and queries.order(turn) == (0, 2, 1)
        ):
            continue
        shape, weights = turn.outputs[0].shape, queries.present_inputs(conv)[1].shape
        if (
            shape is not None
            and weights is not None
            and shape[1:] == (grid[0] * grid[1], weights[0])
        ):
            yield Embedding(conv, turn.outputs[0], *grid)


def _grid(conv: ir.Node) -> tuple[int, int] | None:
    """How many patches lie along each side, if they tile an image of a fixed size."""
    image, weights, get = (
        queries.present_inputs(conv)[0].shape,
        conv.inputs[1],
        conv.attributes.get_ints,
    )
    if image is None or len(image) != 4 or weights is None or weights.const_value is None:
        return None
    _, channels, height, width = weights.const_value.shape.numpy()
    plain = not any(get("pads", ())) and set(get("dilations", [1])) == {1} and image[1] == channels
    tiles = tuple(get("strides", ())) == (height, width) != (1, 1)
    if not (plain and tiles and channels <= _MOST_CHANNELS):
        return None
    if not isinstance(image[2], int) or not isinstance(image[3], int):
        return None
    return (
        None if image[2] % height or image[3] % width else (image[2] // height, image[3] // width)
    )


def multiply(model: ir.Model) -> None:
    editor = Editor(model)
    for embedding in list(find(model)):
        _multiply(editor, embedding)
    editor.finish()


def _multiply(editor: Editor, embedding: Embedding) -> None:
    conv, rows, columns = embedding.conv, embedding.rows, embedding.columns
    image, weights, *bias = queries.present_inputs(conv)
    filters = queries.constant(weights)
    assert filters is not None
    outputs, channels, height, width = filters.shape
    cut = editor.reshaped(conv, image, 0, channels, rows, height, columns, width)
    gathered = editor.before(conv, "Transpose", cut, dtype=image.dtype, perm=[0, 2, 4, 1, 3, 5])
    flat = editor.reshaped(conv, gathered, 0, rows * columns, channels * height * width)
    matrix = np.ascontiguousarray(filters.reshape(outputs, -1).T)
    operands = [flat, editor.constant(f"{weights.name}/matrix", matrix)]
    tokens = editor.before(conv, "MatMul", *operands, dtype=image.dtype)
    if bias:
        tokens = editor.before(conv, "Add", tokens, *bias, dtype=image.dtype)
    # Something may still read the shape of the convolution's result.
    turned = editor.before(conv, "Transpose", tokens, dtype=image.dtype, perm=[0, 2, 1])
    editor.supersede(conv.outputs[0], editor.reshaped(conv, turned, 0, outputs, rows, columns))
    editor.supersede(embedding.tokens, tokens)

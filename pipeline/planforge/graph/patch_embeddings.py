"""Finding the convolution that cuts a vision transformer's image into patches."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from planforge.graph import queries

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

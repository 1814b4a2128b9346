"""Constant scales and shifts that follow a tensor, with one number for each channel."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.io.frames import Array


@dataclass(frozen=True)
class Scaling:
    """`result` is the tensor times `gain`, plus `shift`."""

    gain: Array
    shift: Array
    result: ir.Value


def following(value: ir.Value, channels: int, axis: int, rank: int) -> Scaling:
    gain, shift = np.ones(channels), np.zeros(channels)
    while found := _by_channel(value, channels, axis, rank):
        node, numbers = found
        if node.op_type in ("Mul", "Div"):
            numbers = numbers if node.op_type == "Mul" else 1 / numbers
            gain, shift = gain * numbers, shift * numbers
        else:
            shift = shift + numbers if node.op_type == "Add" else shift - numbers
        value = node.outputs[0]
    return Scaling(gain, shift, value)


def _by_channel(
    value: ir.Value, channels: int, axis: int, rank: int
) -> tuple[ir.Node, Array] | None:
    """The only reader of `value` and its constant, if that has one number for each channel."""
    node = queries.sole_consumer(value)
    if node is None or queries.op(node) not in ("Add", "Div", "Mul", "Sub"):
        return None
    if node.graph is not value.graph:  # a branch cannot return a tensor of the graph around it
        return None
    is_first = node.inputs[0] is value
    numbers = queries.constant(node.inputs[int(is_first)])
    if numbers is None or numbers.ndim > rank or not (is_first or node.op_type in ("Add", "Mul")):
        return None
    shape = (1,) * (rank - numbers.ndim) + numbers.shape
    usable = np.isfinite(numbers).all() and (node.op_type != "Div" or numbers.all())
    fits = numbers.size == shape[axis] and shape[axis] in (1, channels)
    return (node, numbers.reshape(-1).astype(np.float64)) if usable and fits else None

"""Showing from the structure that attention gives the other texts of a row no weight.

Runs cannot show it: a head may fire on rare words alone, and a tiny weight matters only beside an
outlier. So this follows the number that a tensor holds where a query meets another text's key.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from planforge.graph import bounds, queries
from planforge.graph.evaluation import evaluate
from planforge.io.frames import Array
from planforge.rewrites.packing.packed_region import Declined
from planforge.rewrites.packing.token_axes import ELEMENTWISE, KEYS, TokenAxes, has

_COMPUTES = ELEMENTWISE | {"DequantizeLinear", "QuantizeLinear"}
_IGNORES_ZEROS = frozenset("MatMul ReduceL1 ReduceL2 ReduceSum ReduceSumSquare".split())
_KEEPS_ZEROS = _IGNORES_ZEROS | {"Div", "ReduceMax", "ReduceMean", "ReduceMin"}
_LOWEST_OPSET = 19  # ONNX's evaluator has no DequantizeLinear before it

Known = Mapping[ir.Value, Array]


def check(region: Sequence[ir.Node], axes: TokenAxes, opset: int) -> None:
    """Each softmax over keys is taken to have the rows' mask, and no other node any mask."""
    between: dict[ir.Value, Array] = {}
    for node in _read(region):
        first, result = queries.present_inputs(node)[0], node.outputs[0]
        loses_keys = has(axes.of.get(first, ()), KEYS) and not has(axes.of[result], KEYS)
        if loses_keys or axes.attends(node):
            if not (queries.op(node) in _IGNORES_ZEROS and _is_zero(first, between)):
                raise Declined(
                    f"node {node.name!r} ({node.op_type}) could mix the texts of a row, as it "
                    "reads attention's scores without a softmax, or weights that are lifted from 0"
                )
            if not loses_keys and _is_zero(queries.present_inputs(node)[1], between):
                between[result] = between[first]  # a product of two sets of weights
        elif axes.normalizes_keys(node):
            between[result] = np.zeros((), (result.dtype or ir.DataType.FLOAT).numpy())
        elif (number := _result(node, between, opset)) is not None:
            between |= dict.fromkeys(node.outputs, number)


def _read(region: Sequence[ir.Node]) -> list[ir.Node]:
    """Without the nodes that a dropped mask or shift has left behind."""
    unread = set[ir.Node]()
    for node in reversed(region):
        readers = (reader for value in node.outputs for reader in queries.consumers(value))
        if unread.issuperset(readers) and not any(v.is_graph_output() for v in node.outputs):
            unread.add(node)
    return [node for node in region if node not in unread]


def _is_zero(value: ir.Value, between: Known) -> bool:
    return value in between and not between[value]


def _result(node: ir.Node, between: Known, opset: int) -> Array | None:
    """None if it may depend on the other text. A NaN from 0 times infinity is the probe's."""
    kind, inputs = queries.op(node), queries.present_inputs(node)
    if between.keys().isdisjoint(inputs):
        return None
    numbers = [between[value] if value in between else _number(value) for value in inputs]
    if kind in _COMPUTES and not any(number is None for number in numbers):
        feed = {queries.name_of(value): n for value, n in zip(inputs, numbers, strict=True)}
        return evaluate(node, feed, max(opset, _LOWEST_OPSET)) if node.outputs[0].dtype else None
    if kind == "Mul":
        return next((between[value] for value in inputs if _is_zero(value, between)), None)
    if kind in _KEEPS_ZEROS:
        return between[inputs[0]] if _is_zero(inputs[0], between) else None
    if kind in ("Concat", "Where"):
        one, *others = numbers[kind == "Where" :]
        return one if all(other is not None and other == one for other in others) else None
    return between.get(inputs[0]) if kind in queries.MOVEMENT else None


def _number(value: ir.Value) -> Array | None:
    low, high = bounds.Analysis().of(value)
    return np.array(low, value.dtype.numpy()) if low == high and value.dtype else None

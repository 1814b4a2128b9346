"""The nodes that a 16-bit float's range or few digits would break."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.precision.halves import index_arithmetic

# A quarter of the largest number, as real inputs can exceed calibration's; the smallest normal one.
_RANGES = {"fp16": (65504 / 4, 2.0**-14), "bf16": (3.38e38 / 4, 2.0**-126)}
_REDUCTIONS = {"ReduceMean", "ReduceSum"}
_NORM_STEPS = {"Add", "Sqrt", "Reciprocal", "Clip", "Max", "Expand", "Reshape", "Pow", "Div", "Log"}


def find(
    model: ir.Model, peaks: Mapping[str, float], masks: Collection[ir.Value], half: str
) -> dict[ir.Node, str]:
    """Node -> why it must stay FP32."""
    hazards: dict[ir.Node, str] = {}
    largest, smallest = _RANGES[half]
    exempt = queries.SHAPE_READERS | {"", "QuantizeLinear", "DequantizeLinear"}
    nodes = [node for node in model.graph.all_nodes() if queries.op(node) not in exempt]
    for node in nodes:
        for value in (*queries.present_inputs(node), *node.outputs):
            if value.dtype != ir.DataType.FLOAT or value in masks:
                continue
            peak = _peak(value, peaks)
            if peak > largest:
                hazards[node] = f"{value.name} reaches {peak:.3g}, too close to {half}'s limit"
            elif 0 < peak < smallest and _small_values_matter(node, value):
                hazards[node] = f"{value.name} stays below {peak:.3g}, which {half} rounds away"
                _keep_until_division(node, hazards)
        if _sums_squares(node):
            reason = "a sum of squares needs the range and the digits"
            hazards.setdefault(node, reason)
            if queries.op(node) in _REDUCTIONS and (
                square := queries.present_inputs(node)[0].producer()
            ):
                hazards.setdefault(square, reason)
            _keep_until_division(node, hazards)
    return index_arithmetic.find(model) | hazards


def _peak(value: ir.Value, peaks: Mapping[str, float]) -> float:
    array = queries.constant(value)
    if array is None:
        return peaks.get(str(value.name), 0.0)
    peak = max(array.max(initial=0), -array.min(initial=0))
    return float(peak if np.isfinite(peak) else np.abs(array[np.isfinite(array)]).max(initial=0))


def _small_values_matter(node: ir.Node, value: ir.Value) -> bool:
    """A bias that training left at almost zero may vanish. An epsilon may not."""
    is_bias = (
        value.const_value is not None
        and value.const_value.size > 1
        and (queries.op(node) == "Add" or value is queries.input_at(node, 2))
    )
    return not is_bias


def _sums_squares(node: ir.Node) -> bool:
    if queries.op(node) not in _REDUCTIONS:
        return queries.op(node) in ("ReduceL2", "ReduceSumSquare")
    source = queries.present_inputs(node)[0].producer()
    return source is not None and (
        queries.op(source) == "Pow"
        or (queries.op(source) == "Mul" and len(set(source.inputs)) == 1)
    )


def _keep_until_division(start: ir.Node, hazards: dict[ir.Node, str]) -> None:
    """A norm stays FP32 until the data has been divided by it."""
    pending = [start]
    while pending:
        node = pending.pop()
        if queries.op(node) == "Div" and queries.constant(node.inputs[0]) is None:
            continue
        for reader in queries.consumers(node.outputs[0]):
            combines = sum(queries.constant(v) is None for v in queries.present_inputs(reader)) > 1
            follows = queries.op(reader) in _NORM_STEPS and not (
                combines and reader.op_type == "Add"
            )
            if (follows or queries.op(reader) == "Mul") and reader not in hazards:
                hazards[reader] = f"it is part of the normalization at {start.name}"
                if follows:
                    pending.append(reader)

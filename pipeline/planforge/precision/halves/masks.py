"""Additive attention masks, made to fit FP16.

Exporters mask with the lowest FP32 number. In FP16 that is minus infinity, and 0 times it is NaN.
Keeping the softmax in FP32 instead would be safe, but would stop attention from being fused.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from planforge.graph import queries

# Far below any score, yet a score added to it stays above FP16's lowest number, -65504.
MASK_VALUE = -40000.0
_CARRIERS = queries.MOVEMENT | {"Add", "Cast", "Max", "Min", "Clip", "Mul"}


def soften(model: ir.Model, peaks: Mapping[str, float]) -> set[ir.Value]:
    """Returns the values that carry a mask, whose calibrated ranges no longer apply."""
    carrying: set[ir.Value] = set()
    for graph in model.graphs():
        for value in graph.initializers.values():
            tensor = value.const_value
            if tensor is not None and _masks(tensor) and (path := _path_to_softmax(value, peaks)):
                value.const_value = _softened(tensor)
                carrying |= path
        for node in graph:
            fill = (
                node.attributes.get_tensor("value")
                if queries.op(node) == "ConstantOfShape"
                else None
            )
            if (
                fill is not None
                and _masks(fill)
                and (path := _path_to_softmax(node.outputs[0], peaks))
            ):
                node.attributes["value"] = ir.AttrTensor("value", _softened(fill))
                carrying |= path
    return carrying


def _masks(tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype != ir.DataType.FLOAT or not 0 < tensor.size <= 1 << 24:
        return False
    values = tensor.numpy()
    return bool(values.min() < MASK_VALUE / 4 and values.max() <= 0)


def _softened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    values = tensor.numpy()
    softened = np.where(np.isinf(values), values, np.maximum(values, np.float32(MASK_VALUE)))
    return ir.tensor(softened, name=tensor.name)


def _path_to_softmax(start: ir.Value, peaks: Mapping[str, float]) -> set[ir.Value] | None:
    """The values from `start` to the softmaxes, or None if it is used for anything else."""
    path, pending = {start}, [start]
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            return None
        for node in queries.consumers(value):
            if queries.op(node) == "Softmax" or (
                queries.op(node) == "Attention" and node.inputs[3] is value
            ):
                continue
            others = [other for other in queries.present_inputs(node) if other is not value]
            scaled = queries.op(node) == "Mul" and any(
                peaks.get(str(o.name), 1) > 1 for o in others
            )
            if queries.op(node) not in _CARRIERS or scaled or node.outputs[0].dtype != start.dtype:
                return None
            pending.extend(output for output in node.outputs if output not in path)
            path.update(node.outputs)
    return path

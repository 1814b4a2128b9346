"""Steps after a model's outputs, made part of its graph: an embedding's pooling, and NMS."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.io.frames import Array

OPSET = 11  # the oldest that has every op here
EMBEDDING = "sentence_embedding"
_FLOAT, _INT = ir.DataType.FLOAT, ir.DataType.INT64


@dataclass(frozen=True)
class Dense:
    weight: Array  # [outputs, inputs]
    bias: Array | None
    activation: str | None  # an ONNX op


class _Tail:
    """Appends nodes to the main graph."""

    def __init__(self, model: ir.Model, name: str) -> None:
        self._model, self._editor, self._name = model, Editor(model), name

    def constant(self, values: Any, dtype: Any = np.int64) -> ir.Value:
        return self._editor.constant(f"{self._name}/constant", np.array(values, dtype))

    def op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = self._editor.node(f"{self._name}/{op_type}", op_type, inputs, **attributes)
        self._model.graph.append(node)
        return node.outputs[0]

    def along(self, op_type: str, value: ir.Value, axis: int, **attributes: Any) -> ir.Value:
        if queries.has_axes_attribute(self._model, op_type):
            return self.op(op_type, value, axes=[axis], **attributes)
        return self.op(op_type, value, self.constant([axis]), **attributes)

    def part(self, value: ir.Value, axis: int, start: int, end: int = 1 << 30) -> ir.Value:
        return self.op("Slice", value, *(self.constant([n]) for n in (start, end, axis)))

    def as_float(self, value: ir.Value) -> ir.Value:
        return value if value.dtype == _FLOAT else self.op("Cast", value, to=_FLOAT)

    def top(self, value: ir.Value, count: int) -> Sequence[ir.Value]:
        name = self._editor.fresh(f"{self._name}/TopK")
        outputs = [ir.val(self._editor.fresh(f"{name}_{part}")) for part in ("values", "indices")]
        inputs = [value, self.constant([count])]
        self._model.graph.append(ir.node("TopK", inputs, outputs=outputs, name=name))
        return outputs

    def finish(self, outputs: dict[str, tuple[ir.Value, ir.DataType, list[Any]]]) -> None:
        """These take the place of the model's outputs. Each has a row for each sample."""
        graph = self._model.graph
        batch = (graph.inputs[0].shape or [None])[0]
        graph.outputs.clear()
        for node in graph:
            for value in node.outputs:
                if value.name in outputs:
                    value.name = self._editor.fresh(str(value.name))
        for name, (value, dtype, sizes) in outputs.items():
            value.name, value.dtype, value.shape = name, dtype, ir.Shape([batch, *sizes])
            graph.outputs.append(value)
        self._editor.finish()


def pool(
    model: ir.Model,
    tokens: ir.Value,
    mask: ir.Value,
    modes: Sequence[str],
    layers: Sequence[Dense],
    normalize: bool,
    dimensions: int | None = None,
) -> None:
    """As sentence-transformers does. `tokens` is [batch, tokens, features], padded at the end."""
    tail, width = _Tail(model, "pooling"), (tokens.shape or [None])[-1]
    tokens, one = tail.as_float(tokens), tail.constant(1, np.float32)
    real = tail.along("Unsqueeze", tail.as_float(mask), 2)
    count = tail.op("Max", tail.along("ReduceSum", real, 1, keepdims=0), one)

    def total(weights: ir.Value) -> ir.Value:
        return tail.along("ReduceSum", tail.op("Mul", tokens, weights), 1, keepdims=0)

    def pooled(mode: str) -> ir.Value:
        if mode == "first":
            return tail.op("Gather", tokens, tail.constant(0), axis=1)
        if mode == "last":  # the one real token that no real one follows
            ends = [tail.part(real, 1, 1), tail.op("Sub", *[tail.part(real, 1, 0, 1)] * 2)]
            return total(tail.op("Relu", tail.op("Sub", real, tail.op("Concat", *ends, axis=1))))
        if mode == "max":
            lowered = tail.op("Mul", tail.op("Sub", one, real), tail.constant(1e4, np.float32))
            return tail.along("ReduceMax", tail.op("Sub", tokens, lowered), 1, keepdims=0)
        divisor = count if mode == "mean" else tail.op("Sqrt", count)
        # Dividing first keeps the sum within FP16's range.
        return total(tail.op("Div", real, tail.along("Unsqueeze", divisor, 2)))

    parts = [pooled(mode) for mode in modes]
    vector = tail.op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
    size = width * len(parts) if isinstance(width, int) else None
    for layer in layers:
        vector = tail.op("MatMul", vector, tail.constant(layer.weight.T, np.float32))
        if layer.bias is not None:
            vector = tail.op("Add", vector, tail.constant(layer.bias, np.float32))
        vector = tail.op(layer.activation, vector) if layer.activation else vector
        size = len(layer.weight)
    if normalize:
        length = tail.along("ReduceL2", vector, 1, keepdims=1)
        vector = tail.op("Div", vector, tail.op("Max", length, tail.constant(1e-12, np.float32)))
    if dimensions:
        vector, size = tail.part(vector, 1, 0, dimensions), size and min(size, dimensions)
    tail.finish({EMBEDDING: (vector, _FLOAT, [size])})


def suppress(
    model: ir.Model, numbers_first: bool, objectness: bool, least: float, iou: float, most: int
) -> None:
    """YOLO's candidates become the `most` best boxes of each image, so every shape is known."""
    tail = _Tail(model, "nms")
    found = tail.as_float(model.graph.outputs[0])
    found = found if numbers_first else tail.op("Transpose", found, perm=[0, 2, 1])
    boxes = tail.op("Transpose", tail.part(found, 1, 0, 4), perm=[0, 2, 1])
    scores = tail.part(found, 1, 4 + objectness)
    if objectness:
        scores = tail.op("Mul", scores, tail.part(found, 1, 4, 5))
    classes = tail.op("ArgMax", scores, axis=1, keepdims=0)
    best = tail.along("ReduceMax", scores, 1, keepdims=1)
    # A candidate competes only in its best class.
    is_other = tail.op("Less", scores, best)
    scores = tail.op("Where", is_other, tail.constant(0, np.float32), scores)
    limits = (tail.constant([most]), *(tail.constant([n], np.float32) for n in (iou, least)))
    chosen = tail.op("NonMaxSuppression", boxes, scores, *limits, center_point_box=1)
    places = tail.op("Gather", chosen, tail.constant([0, 2]), axis=1)  # the image, the candidate
    best = tail.op("Gather", best, tail.constant(0), axis=1)
    zeros = tail.op("Mul", best, tail.constant(0, np.float32))
    kept = tail.op("ScatterND", zeros, places, tail.op("GatherND", best, places))
    top, order = tail.top(kept, most)
    is_real = tail.op("Greater", top, tail.constant(0, np.float32))
    real = tail.op("Cast", is_real, to=_FLOAT)
    corners = tail.op("Concat", *[tail.along("Unsqueeze", order, 2)] * 4, axis=2)
    boxes = tail.op("GatherElements", boxes, corners, axis=1)
    centres = tail.part(boxes, 2, 0, 2)
    halves = tail.op("Mul", tail.part(boxes, 2, 2), tail.constant(0.5, np.float32))
    boxes = tail.op("Concat", *(tail.op(sign, centres, halves) for sign in ("Sub", "Add")), axis=2)
    classes = tail.op("GatherElements", classes, order, axis=1)
    count = tail.op("Cast", tail.along("ReduceSum", real, 1, keepdims=0), to=_INT)
    # Beyond the count all is zero: which of the dropped candidates land there is arbitrary.
    tail.finish(
        {
            "boxes": (tail.op("Mul", boxes, tail.along("Unsqueeze", real, 2)), _FLOAT, [most, 4]),
            "scores": (top, _FLOAT, [most]),
            "labels": (tail.op("Where", is_real, classes, tail.constant(0)), _INT, [most]),
            "count": (count, _INT, []),
        }
    )

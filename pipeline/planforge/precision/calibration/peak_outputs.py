"""Reducing tensors to their peaks inside the graph, as copying them off a GPU takes far longer."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from planforge.data.sample import Sample
from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.graph.reference import Reference
from planforge.io.frames import Arrays
from planforge.shapes.signature import Shape

_LOWEST_OPSET = 7  # ONNX Runtime lacks the earlier forms of the ops below


class PeakOutputs:
    def __init__(self, model: ir.Model, brief: Collection[str], shaped: Collection[str]) -> None:
        """Adds outputs to `model`, for the peaks of those in `brief` and the shapes of `shaped`."""
        self._editor, outputs = Editor(model), model.graph.outputs
        brief = brief if queries.opset(model) >= _LOWEST_OPSET else ()
        self._flat = self._editor.constant("peak", np.array([-1]))
        self._zero = self._editor.constant("peak", np.zeros(1, np.float32))
        values = {queries.name_of(value): value for value in outputs}
        self._whole = [name for name in values if name not in brief]
        self._brief = [name for name in values if name in brief]
        self._shapes = {
            name: self._output(self._op("Shape", values[name], dtype=ir.DataType.INT64))
            for name in self._brief
            if name in shaped
        }
        numbers = [number for name in self._brief for number in self._peak_and_sum(values[name])]
        self._numbers = [self._output(self._op("Concat", *numbers, axis=0))] if numbers else []

    def _op(
        self, op: str, *inputs: ir.Value, dtype: ir.DataType = ir.DataType.FLOAT, **attributes: int
    ) -> ir.Value:
        wish = f"{inputs[-1].name}/{op}"
        node = self._editor.node(wish, op, inputs, dtype, None, "", **attributes)
        self._editor.model.graph.append(node)
        return node.outputs[0]

    def _output(self, value: ir.Value) -> str:
        self._editor.model.graph.outputs.append(value)
        return queries.name_of(value)

    def _peak_and_sum(self, value: ir.Value) -> tuple[ir.Value, ir.Value]:
        """A maximum may skip a NaN, but a sum cannot. The zero is for an empty tensor."""
        flat = self._op("Reshape", self._op("Abs", value), self._flat)
        magnitudes = self._op("Concat", self._zero, flat, axis=0)
        return self._op("ReduceMax", magnitudes), self._op("ReduceSum", magnitudes)

    def run(self, reference: Reference, sample: Sample) -> tuple[Arrays, dict[str, Shape]]:
        """Each tensor, or its peak alone if all of it is finite; and the tensors' shapes."""
        wanted = [*self._whole, *self._shapes.values(), *self._numbers]
        found = reference.run(sample.feed, sample.origin, wanted)
        peaks, sums = np.reshape([found[name] for name in self._numbers], (-1, 2)).T
        odd = (
            name for name, total in zip(self._brief, sums, strict=True) if not np.isfinite(total)
        )
        if missing := [name for name in odd if name not in found]:
            self._whole += missing  # a masked score, say, which the next sample will have too
            return self.run(reference, sample)
        whole = sample.feed | {name: found[name] for name in self._whole}
        shapes = {name: tuple(found[output].tolist()) for name, output in self._shapes.items()}
        tensors = dict(zip(self._brief, map(np.asarray, peaks), strict=True)) | whole
        return tensors, shapes | {name: array.shape for name, array in whole.items()}

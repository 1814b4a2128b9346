"""Tensors that are the same for every sample, worked out once.

A dynamic batch size keeps runtimes from folding them, so a position encoding that is summed up
from a mask of ones is computed again in each call.
"""

import math

import numpy as np
import onnx_ir as ir

from planforge.backends.protocol import Refused
from planforge.graph import bounds, queries
from planforge.graph.edit import Editor
from planforge.graph.evaluation import evaluate
from planforge.io.frames import Array
from planforge.rewrites.rewrite import ON_GPUS, Rewrite
from planforge.rewrites.shapes.lean_shapes import LeanShapes

_RESHAPING = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
_COMPUTING = frozenset(
    "Add And Cast Concat Cos CumSum Div Exp Log Mul Neg Not Pow Sin Slice Sqrt Sub Transpose "
    "Where".split()
)
_LARGEST = 1 << 22  # elements for one sample
_LARGEST_EXACT = 1 << 53  # bounds are floats


class FoldInvariants(Rewrite):
    """Store what is the same for every sample of a dynamic batch, such as a position encoding."""

    name, order, offers = "fold_invariants", 20, ON_GPUS
    helped_by = (LeanShapes,)  # it finds the batch size where inference has lost it

    def rewrite(self, editor: Editor) -> None:
        found = _Invariants(editor.model)
        try:
            folded = [(value, found.once(value)) for value in found.results()]
        except Refused:
            return
        for value, once in folded:
            node, (axis, name) = value.producer(), _free_axis(value)
            assert node is not None
            source, position = found.dims[name]
            sizes = editor.before(node, "Shape", source)
            index = editor.constant(f"{node.name}/axis", np.array([position]))
            parts = [editor.before(node, "Gather", sizes, index)]
            if later := once.ndim - axis - 1:
                parts.append(editor.constant(f"{node.name}/later", np.ones(later, np.int64)))
            target = editor.before(node, "Concat", *parts, axis=0)
            constant = editor.constant(f"{node.name}/once", once)
            editor.supersede(value, editor.before(node, "Expand", constant, target))


class _Invariants:
    """Each has one dynamic size, which is an input's, and only repeats itself along that axis."""

    def __init__(self, model: ir.Model) -> None:
        self.dims = {
            dim.value: (value, axis)
            for value in model.graph.inputs
            for axis, dim in enumerate(value.shape or ())
            if not isinstance(dim, int) and dim.value
        }
        self._opset = queries.opset(model)
        self._filled: dict[ir.Value, float] = {}
        self._computed: dict[ir.Value, ir.Node] = {}
        self._arrays: dict[ir.Value, Array] = {}
        known = bounds.Analysis()
        for node in model.graph:
            if len(node.outputs) != 1 or not self._fits(result := node.outputs[0]):
                continue
            low, high = known.of(result)
            if low == high and (abs(low) < _LARGEST_EXACT or queries.is_float(result)):
                self._filled[result] = low
            elif self._keeps_repeating(node):
                self._computed[result] = node

    def results(self) -> list[ir.Value]:
        """Those that take work to compute, and that the rest of the graph reads."""
        return [
            value
            for value in self._computed
            if value.is_graph_output()
            or any(reader.outputs[0] not in self._computed for reader in queries.consumers(value))
        ]

    def once(self, wanted: ir.Value) -> Array:
        """Its elements where the dynamic size is 1."""
        for value, node in self._computed.items():
            if value not in self._arrays:
                self._arrays[value] = self._compute(node)
            if value is wanted:
                break
        return self._arrays[wanted]

    def _fits(self, value: ir.Value) -> bool:
        free = [dim.value for dim in value.shape or () if not isinstance(dim, int)]
        is_numeric = value.dtype not in (None, ir.DataType.STRING)
        if len(free) != 1 or free[0] not in self.dims or not is_numeric:
            return False
        return 0 < math.prod(_shape_once(value)) <= _LARGEST

    def _repeats(self, value: ir.Value | None) -> bool:
        return value in self._filled or value in self._computed

    def _keeps_repeating(self, node: ir.Node) -> bool:
        kind, result, inputs = queries.op(node), node.outputs[0], queries.present_inputs(node)
        sources = [value for value in inputs if self._repeats(value)]
        if {_free_axis(value)[1] for value in sources} != {_free_axis(result)[1]}:
            return False
        if kind in _RESHAPING:
            return sources[0] is inputs[0] and _stride(inputs[0]) == _stride(result)
        others = [value for value in inputs if value not in sources]
        if kind not in _COMPUTING or any(queries.constant(value) is None for value in others):
            return False
        if kind == "CumSum":
            axis = queries.scalar(inputs[1])
            return axis is not None and axis % len(_shape_once(result)) != _free_axis(result)[0]
        return True

    def _array(self, value: ir.Value) -> Array | None:
        if value in self._filled:
            assert value.dtype is not None
            return np.full(_shape_once(value), self._filled[value]).astype(value.dtype.numpy())
        return self._arrays[value] if value in self._arrays else queries.constant(value)

    def _compute(self, node: ir.Node) -> Array:
        result, inputs = node.outputs[0], queries.present_inputs(node)
        if node.op_type in _RESHAPING:
            return np.reshape(np.asarray(self._array(inputs[0])), _shape_once(result))
        feed = {queries.name_of(value): self._array(value) for value in inputs}
        array = evaluate(node, feed, self._opset)
        if array.shape != _shape_once(result):
            raise Refused(f"the model declares a wrong shape for {result.name!r}.")
        return array


def _free_axis(value: ir.Value) -> tuple[int, str]:
    dims = enumerate(value.shape or ())
    return next((axis, str(dim.value)) for axis, dim in dims if not isinstance(dim, int))


def _shape_once(value: ir.Value) -> tuple[int, ...]:
    return tuple(dim if isinstance(dim, int) else 1 for dim in value.shape or ())


def _stride(value: ir.Value) -> int:
    """A reshape that keeps this mixes no samples."""
    return math.prod(_shape_once(value)[_free_axis(value)[0] :])

"""What a head makes of the mask, as far as that acts alike on texts of every length.

A run shows that a mask or an index keeps padding out at the lengths that were tried. That holds for
the others only if no length decides it.
"""

import contextlib
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from planforge.backends.protocol import Refused
from planforge.graph import queries
from planforge.graph.evaluation import evaluate
from planforge.io.frames import Array
from planforge.rewrites.packing.token_axes import ELEMENTWISE

_HIDDEN = -100  # a softmax makes nothing of it
_HIDDEN_AT_ANY_TEMPERATURE = -1e8
_RESHAPES = frozenset("Expand Flatten Identity Reshape Squeeze Tile Transpose Unsqueeze".split())
_COPIES = _RESHAPES | {"Slice", "Split"}
# Whatever these do to a count shows in runs on the shortest and the longest texts.
_STEADY = frozenset(
    "Add ArgMax ArgMin Cast Clip Concat Constant CumSum Max Min Mul Neg NonZero Range ReduceMax "
    "ReduceMin ReduceSum Relu Slice Split Sub".split()
)


class PaddingMarks:
    """A mark is made from the mask, and has one known value on all padding."""

    def __init__(self, model: ir.Model, mask: ir.Value, scores: Collection[ir.Value]) -> None:
        """`scores` are the tensors that follow from attention."""
        assert mask.dtype is not None
        self._opset = queries.opset(model)
        self._marks = {mask: np.zeros((), mask.dtype.numpy())}
        self._counts: set[ir.Value] = set()  # made from the mask or a size, but not place by place
        self._switched: set[ir.Value] = set()  # a count may have met a threshold on the way
        self._narrowed: set[ir.Value] = set()  # marks that a switch may spread over a whole text
        for node in model.graph:
            reads_mark = not self._marks.keys().isdisjoint(node.inputs)
            if reads_mark and (fill := self._on_padding(node)) is not None:
                self._mark(node, fill, scores)
            self._follow_counts(node, reads_mark)

    def __contains__(self, value: ir.Value | None) -> bool:
        return value in self._marks

    def is_switched(self, value: ir.Value | None) -> bool:
        return value in self._switched

    def _mark(self, node: ir.Node, fill: Array, scores: Collection[ir.Value]) -> None:
        can_hide = queries.op(node) in ELEMENTWISE - {"Div"}
        operands = node.inputs if can_hide else node.inputs[:1]
        others = (value for value in operands if value not in self._marks and value not in scores)
        if not self._narrowed.isdisjoint(operands) or any(map(self.is_switched, others)):
            if fill <= _HIDDEN:  # a penalty on every position is none, so padding would be read
                return
            self._narrowed.update(node.outputs)
        self._marks |= dict.fromkeys(node.outputs, fill)

    def _follow_counts(self, node: ir.Node, reads_mark: bool) -> None:
        kind = queries.op(node)
        inputs = node.inputs[:1] if kind in _RESHAPES else node.inputs
        if kind in queries.SHAPE_READERS:
            self._counts.update(node.outputs)
        elif not self._counts.isdisjoint(inputs):
            self._counts.update(node.outputs)
            if _may_switch(node, self._counts) or not self._switched.isdisjoint(inputs):
                self._switched.update(node.outputs)
        elif reads_mark and kind not in ELEMENTWISE | _COPIES:
            self._counts.update(node.outputs)

    def _known(self, value: ir.Value) -> Array | None:
        if value in self._marks:
            return self._marks[value]
        if (array := queries.constant(value)) is not None:
            is_uniform = array.size and (array == array.flat[0]).all()
            return np.asarray(array.flat[0]) if is_uniform else None
        if node := queries.made_by(value, "ConstantOfShape"):
            return queries.fill(node)
        if (node := value.producer()) and queries.op(node) in _COPIES:
            return self._known(queries.present_inputs(node)[0])
        return None

    def _on_padding(self, node: ir.Node) -> Array | None:
        kind, inputs = queries.op(node), queries.present_inputs(node)
        marks = [self._marks.get(value) for value in inputs]
        if kind in _COPIES:
            return marks[0]
        if kind == "Softmax" and marks[0] is not None and marks[0] <= _HIDDEN:
            return np.zeros_like(marks[0])
        if kind not in ELEMENTWISE or node.outputs[0].dtype is None:
            return None
        known = {queries.name_of(value): self._known(value) for value in inputs}
        if all(fill is not None for fill in known.values()):
            with contextlib.suppress(Refused):
                return evaluate(node, known, self._opset)
        if kind == "Where":
            chosen, other = map(self._known, inputs[1:])
            if marks[0] is not None:
                return chosen if marks[0] else other
            return chosen if chosen is not None and chosen == other else None
        fills = (_absorbing(kind, at, fill) for at, fill in enumerate(marks) if fill is not None)
        return next((fill for fill in fills if fill is not None), None)


def _absorbing(kind: str, operand: int, fill: Array) -> Array | None:
    """The result, if this operand settles it whatever the other one is."""
    if not fill and (kind in ("And", "Mul") or (kind, operand) == ("Div", 0)):
        return fill
    if kind == "Or" and fill:
        return fill
    if (kind, operand) == ("Div", 0) and fill <= _HIDDEN_AT_ANY_TEMPERATURE:
        return fill
    if kind in ("Add", "Sub"):
        term = np.asarray(-fill) if (kind, operand) == ("Sub", 1) else fill
        return term if term <= _HIDDEN else None
    return None


def _may_switch(node: ir.Node, counts: set[ir.Value]) -> bool:
    kind = queries.op(node)
    if kind == "Gather":
        return node.inputs[1] in counts
    if kind == "Mod":  # by the padded length, it only counts from the end
        return node.inputs[1] not in counts
    is_test = kind == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL
    return is_test or kind not in _STEADY | _RESHAPES

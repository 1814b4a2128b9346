"""Following what packing changes through the nodes after the last attention.

Equal outputs prove little: an argmax, a threshold or one large value can hide a difference on the
inputs that were tried. So a difference lasts until a node picks it out or masks it.
"""

from collections.abc import Mapping
from enum import IntEnum

import onnx_ir as ir

from planforge.graph import queries
from planforge.rewrites.packing.packed_region import ancestors, region
from planforge.rewrites.packing.padding_marks import PaddingMarks
from planforge.rewrites.packing.token_axes import BATCH, TOKENS, TokenAxes

_MOVES = frozenset("Flatten Identity Reshape Squeeze Transpose Unsqueeze".split())
_PICKS = frozenset("Compress Gather GatherElements GatherND Slice Split".split())
_WEIGHS = frozenset({"Einsum", "MatMul", "Mul", "Where"})
_SHIFTS = frozenset({"Add", "Sub"})


class Difference(IntEnum):
    NONE = 0
    ON_PADDING = 1  # of a tensor that starts with [batch, sequence]
    ANYWHERE = 2


class HeadTrace:
    def __init__(self, model: ir.Model, mask: ir.Value, axes: TokenAxes) -> None:
        attending = {node for node in model.graph if axes.attends(node)}
        needed, inside = ancestors(attending), set(region(model, mask, axes))
        self._packed = {value for node in attending for value in node.outputs}
        self._nodes: list[ir.Node] = []
        for node in model.graph:
            if queries.op(node) in queries.SHAPE_READERS or self._packed.isdisjoint(node.inputs):
                continue
            self._packed.update(node.outputs)
            if node not in needed:
                self._nodes.append(node)
        self._marks = PaddingMarks(model, mask, self._packed)
        # On packed rows, only a tensor with a batch and a sequence can be put back for comparing.
        self.compared = [
            queries.name_of(value)
            for node in self._nodes
            for value in node.outputs
            if axes.was_seen(value)
            and (node not in inside or axes.of[value][:2] == ((BATCH,), (TOKENS,)))
        ]

    def differences(
        self, seen: Mapping[str, Difference], per_token: frozenset[str]
    ) -> dict[str, Difference]:
        """What may differ on other inputs, given what was `seen` to."""
        found = dict.fromkeys(self._packed, Difference.ON_PADDING)

        def is_visible(value: ir.Value) -> bool:
            return seen.get(value.name or "", found[value]) == found[value]

        for node in self._nodes:
            changed = [value for value in queries.present_inputs(node) if found.get(value)]
            inherited = max((found[value] for value in changed), default=Difference.NONE)
            is_cleared = all(map(is_visible, changed)) and self._discards(node, changed)
            for value in node.outputs:
                if (own := seen.get(value.name or "")) is None:
                    found[value] = inherited
                elif is_cleared or not inherited:
                    found[value] = own
                else:
                    is_moved = value.name not in per_token
                    found[value] = Difference.ANYWHERE if is_moved else max(own, inherited)
        return {**seen, **{value.name: found[value] for value in found if value.name}}

    def _discards(self, node: ir.Node, changed: list[ir.Value]) -> bool:
        """Whether the node, if its result is the same, has left out what differed on any input."""
        kind = queries.op(node)
        if kind in _MOVES:
            return True
        if kind in _PICKS:  # an index that the tokens or a threshold steer may land on padding
            indices = queries.present_inputs(node)[1:]
            return not any(i in self._packed or self._marks.is_switched(i) for i in indices)
        operands = node.inputs[:1] if kind == "Where" else node.inputs
        masks = [value for value in operands if value in self._marks and value not in changed]
        if kind in _SHIFTS:
            return not self._packed.issuperset(masks)
        return kind in _WEIGHS and bool(masks)

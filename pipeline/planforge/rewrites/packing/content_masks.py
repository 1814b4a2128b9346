"""Finding a mask on attention's scores that depends on what a text says.

It could hide all of a query's own keys. The other texts of the row are hidden no deeper, so the
softmax would read them. A mask by position does that in every run, which the study sees.
"""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from planforge.graph import queries
from planforge.rewrites.packing.packed_region import Declined, ancestors
from planforge.rewrites.packing.token_axes import ELEMENTWISE

_LEAST_PENALTY = 1e4  # FP16 brings all greater ones down to about the same
_SCALES = frozenset({"Div", "Gather", "GatherElements", "GatherND", "Mul", "Pow", "PRelu"})
_PASSES_PENALTIES = ELEMENTWISE | queries.MOVEMENT | {"ConstantOfShape"}


def check(model: ir.Model, mask: ir.Value, softmaxes: Sequence[ir.Node]) -> None:
    arithmetic = ancestors(set(softmaxes), _PASSES_PENALTIES).difference(softmaxes)
    content, penalties = set(model.graph.inputs) - {mask}, set[ir.Value]()
    for node in model.graph:
        inputs = queries.present_inputs(node)
        if queries.op(node) not in queries.SHAPE_READERS and not content.isdisjoint(inputs):
            content.update(node.outputs)
        if node not in arithmetic or node.outputs[0].dtype == ir.DataType.BOOL:
            continue
        large = [value for value in inputs if value in penalties or _is_penalty(value)]
        if _steers(node, large, content):
            raise Declined(
                f"node {node.name!r} ({node.op_type}) masks keys by the text's content. If it hid "
                "them all, the query would read the other texts of its row"
            )
        if large:
            penalties.update(node.outputs)


def _is_penalty(value: ir.Value) -> bool:
    filler = queries.made_by(value, "ConstantOfShape")
    array = queries.fill(filler) if filler else queries.constant(value)
    if array is None or not queries.is_float(value):
        return False
    return bool((abs(array) >= _LEAST_PENALTY).any())


def _steers(node: ir.Node, large: Sequence[ir.Value], content: Collection[ir.Value]) -> bool:
    kind, inputs = queries.op(node), queries.present_inputs(node)
    if kind == "Log":
        return inputs[0] in content
    if kind == "Where":
        return bool(large) and inputs[0] in content
    others = (value for value in inputs if [value] != large)
    return kind in _SCALES and bool(large) and any(value in content for value in others)

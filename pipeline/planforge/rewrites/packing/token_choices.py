"""Heads that choose tokens by their ids, such as all but the special ones, or the last real one.

Such a head reads padding if it has the wrong id, and no run on generated ids can rule that out.
So does one that is given a weight for each token.
"""

from collections.abc import Collection

import onnx_ir as ir

from planforge.graph import queries
from planforge.rewrites.packing.token_axes import TokenAxes

_TESTS = frozenset("ArgMax ArgMin Equal Greater GreaterOrEqual Less LessOrEqual TopK".split())


def choices(
    model: ir.Model, mask: ir.Value, mixed: Collection[ir.Node], axes: TokenAxes
) -> set[ir.Value]:
    """What is computed from other inputs than the mask, ahead of any embedding or attention."""
    given = {value for value in model.graph.inputs if value is not mask}
    found = {value for value in given if not queries.is_float(value) or axes.may_have_tokens(value)}
    for node in model.graph:
        reads_values = queries.op(node) not in queries.SHAPE_READERS
        if node in mixed or not reads_values or given.isdisjoint(node.inputs):
            continue
        given.update(node.outputs)
        is_carried = not found.isdisjoint(node.inputs[:1] if _is_lookup(node) else node.inputs)
        if is_carried or queries.op(node) in _TESTS:
            found.update(node.outputs)
    return found


def _is_lookup(node: ir.Node) -> bool:
    """A table with one number for each id is a weight of the token, and no embedding."""
    shape = list(queries.present_inputs(node)[0].shape or ())
    return queries.op(node) == "Gather" and len(shape) == 2 and shape[1] != 1

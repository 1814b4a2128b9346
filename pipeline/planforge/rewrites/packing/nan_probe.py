"""Which tensors show that a NaN has passed from one text to another.

It passes in attention, where a weight of 0 does not keep it out. The outputs need not show it, as
a ReLU, a maximum or a label may turn it into a wrong number.
"""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from planforge.graph import queries
from planforge.rewrites.packing.token_axes import TokenAxes

_KEEPS_NAN = frozenset(
    "Add Cast Concat Div Gemm Identity LayerNormalization MatMul Mul Neg Reshape Slice Squeeze Sub "
    "Sum Transpose Unsqueeze".split()
)
_PRODUCTS = frozenset({"Gemm", "MatMul"})  # which lose it once they are quantized


def probed(
    region: Sequence[ir.Node], axes: TokenAxes, preferred: Collection[ir.Value]
) -> list[ir.Value]:
    """Every attention's NaN reaches one of them. That is mostly the last hidden state alone."""
    keeping = [node for node in region if _keeps_nan(node)]
    weightless = [node for node in keeping if queries.op(node) not in _PRODUCTS]
    found = list[ir.Value]()
    for attention in filter(axes.attends, reversed(region)):
        reached = _reached(attention.outputs, keeping)
        if not reached.keys().isdisjoint(found):
            continue
        residuals = _reached((v for v in reached if _is_residual_sum(v, axes)), weightless)
        candidates = [v for v in reached if v in preferred] or residuals or reached
        found.append(max(candidates, key=list(reached).index))
    return found


def _keeps_nan(node: ir.Node) -> bool:
    if queries.op(node) == "Cast":
        return ir.DataType(node.attributes.get_int("to", 0)).is_floating_point()
    return queries.op(node) in _KEEPS_NAN


def _is_residual_sum(value: ir.Value, axes: TokenAxes) -> bool:
    added = queries.made_by(value, "Add")
    return added is not None and all(term in axes.of for term in added.inputs)


def _reached(sources: Iterable[ir.Value], nodes: Sequence[ir.Node]) -> dict[ir.Value, None]:
    reached = dict.fromkeys(sources)
    for node in nodes:
        if not reached.keys().isdisjoint(node.inputs):
            reached[node.outputs[0]] = None
    return reached

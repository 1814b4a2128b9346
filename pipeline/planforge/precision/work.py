"""How much compute each node holds."""

import math
from collections.abc import Callable, Mapping

import onnx_ir as ir

from planforge.graph import walk

HEAVY = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU"})


def multiply_accumulates(node: ir.Node, shape_of: Callable[[ir.Value], tuple[int, ...]]) -> float:
    first, *others = (shape_of(value) for value in walk.present_inputs(node)[:3])
    results, second = math.prod(shape_of(node.outputs[0])), others[0] if others else ()
    match walk.op(node):
        case "Conv":
            return results * math.prod(second[1:])
        case "ConvTranspose":
            return math.prod(first) * math.prod(second[1:])
        case "Gemm" if node.attributes.get_int("transA", 0):
            return results * first[0]
        case "Attention":
            return 2 * results * second[-2]
        case "LSTM" | "GRU":
            return math.prod(first[:2]) * sum(map(math.prod, others))
    return results * math.prod(first[-1:])


def shares(
    model: ir.Model, work: Mapping[str, float], precision_of: Callable[[ir.Node], str]
) -> dict[str, float]:
    """The share of multiply-accumulates in each precision, or of nodes in a graph without any."""
    nodes = [node for node in walk.data_nodes(model) if walk.op(node) not in walk.CONTROL_FLOW]
    # Calibration cannot see into subgraphs, so a node there counts as much as its weights.
    weights = {
        node: work.get(walk.name_of(node))
        or max((v.const_value.size for v in walk.present_inputs(node) if v.const_value), default=1)
        for node in nodes
        if walk.op(node) in HEAVY
    } or {n: 1 for n in nodes if n.op_type != "Cast" and _is_float(n.outputs[0])}
    totals: dict[str, float] = {}
    for node, weight in weights.items():
        totals[precision_of(node)] = totals.get(precision_of(node), 0) + weight
    whole = sum(totals.values())
    return {name: total / whole for name, total in sorted(totals.items())} or {"fp32": 1.0}


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()

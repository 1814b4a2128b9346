"""How much compute each node holds."""

import math
from collections.abc import Callable, Collection, Mapping

import onnx_ir as ir

from planforge.graph import queries
from planforge.precision.registry import PRECISIONS

HEAVY = frozenset(
    "Conv ConvTranspose MatMul Gemm Einsum Attention LSTM GRU RNN MatMulInteger".split()
)
_FUSED = frozenset("Attention FusedConv FusedGemm FusedMatMul GemmFastGelu".split())
_RESTORING = ("DequantizeLinear", "Transpose")
_NAMES = {dtype: one.name for one in PRECISIONS.values() for dtype in one.types}


def multiply_accumulates(node: ir.Node, shape_of: Callable[[ir.Value], tuple[int, ...]]) -> float:
    first, *others = (shape_of(value) for value in queries.present_inputs(node)[:3])
    results, second = math.prod(shape_of(node.outputs[0])), others[0] if others else ()
    match queries.op(node):
        case "Conv":
            return results * math.prod(second[1:])
        case "ConvTranspose":
            return math.prod(first) * math.prod(second[1:])
        case "Gemm" if node.attributes.get_int("transA", 0):
            return results * first[0]
        case "Attention":
            return 2 * results * second[-2]
        case "LSTM" | "GRU" | "RNN":
            return math.prod(first[:2]) * sum(map(math.prod, others))
    return results * math.prod(first[-1:])


def shares(
    model: ir.Model,
    work: Mapping[str, float],
    by_flag: str | None = None,
    in_fp32: Collection[ir.Node] = (),
) -> dict[str, float]:
    """The share of multiply-accumulates in each precision, or of nodes in a graph without any.

    `by_flag` is the precision that a builder's flag gives to float nodes other than `in_fp32`.
    """
    nodes = [
        node for node in queries.data_nodes(model) if queries.op(node) not in queries.CONTROL_FLOW
    ]
    heavy = {node: _weight_count(node) for node in nodes if _is_heavy(node)}
    # Calibration counts neither in subgraphs nor in other domains. A weight there is taken to be
    # used as often as those that it did count.
    counted = {node: work[node.name] for node in heavy if node.name and work.get(node.name)}
    uses = sum(counted.values()) / sum(heavy[node] for node in counted) if counted else 1
    weights = {node: counted.get(node, count * uses) for node, count in heavy.items()} or {
        n: 1 for n in nodes if n.op_type != "Cast" and any(map(queries.is_float, n.outputs))
    }
    totals: dict[str, float] = {}
    for node, weight in weights.items():
        name = _precision_of(node)
        name = by_flag if by_flag and name == "fp32" and node not in in_fp32 else name
        totals[name] = totals.get(name, 0) + weight
    whole = sum(totals.values())
    return {name: total / whole for name, total in sorted(totals.items())} or {"fp32": 1.0}


def _is_heavy(node: ir.Node) -> bool:
    return queries.op(node) in HEAVY or (node.domain == "com.microsoft" and node.op_type in _FUSED)


def _weight_count(node: ir.Node) -> int:
    """Of its largest constant operand, which may be quantized."""
    operands = (_behind(v, "QuantizeLinear").const_value for v in queries.present_inputs(node))
    return max([1, *(tensor.size for tensor in operands if tensor is not None)])


def _precision_of(node: ir.Node) -> str:
    """A product is as low as its weight."""
    value = queries.input_at(node, 1) if _is_heavy(node) else None
    value = _behind(value or next(filter(queries.is_float, node.outputs), node.outputs[0]))
    return _NAMES.get(value.dtype.name if value.dtype else "", "fp32")


def _behind(value: ir.Value, *op_types: str) -> ir.Value:
    """`value` before it was dequantized, transposed or put through one of `op_types`."""
    while (node := value.producer()) and queries.op(node) in (*_RESTORING, *op_types):
        value = queries.present_inputs(node)[0]
    return value

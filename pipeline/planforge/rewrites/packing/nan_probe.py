"""The output that shows whether a NaN has passed from one text to another.

It passes in attention, where a weight of 0 does not keep it out. The model's outputs need not show
it, as a ReLU, a maximum or a quantizer may turn it into a wrong number.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.rewrites.packing.token_axes import KEYS, TokenAxes, has
from planforge.shapes.packing import PROBE

_KEEPS_NAN = frozenset(
    "Add Cast Concat Div Gemm Identity LayerNormalization MatMul Mul Neg Reshape Slice Squeeze Sub "
    "Sum Transpose Unsqueeze".split()
)
_PRODUCTS = frozenset({"Gemm", "MatMul"})
_QUANTIZERS = frozenset({"DynamicQuantizeLinear", "QuantizeLinear"})


def probed(
    region: Sequence[ir.Node], axes: TokenAxes, preferred: Collection[ir.Value]
) -> list[ir.Value]:
    """Every attention's NaN reaches one of them. That is mostly the last hidden state alone.

    The keys' NaN spreads in the softmax, and the values' in the product after it.
    """
    keeping, weightless = _keeping_nan(region)
    found = list[ir.Value]()
    for node in reversed(region):
        weighs = queries.op(node) == "Softmax" and has(axes.of[node.outputs[0]], KEYS)
        if not (weighs or axes.attends(node)):
            continue
        reached = _reached(node.outputs, keeping)
        if reached.keys().isdisjoint(found):
            residuals = _reached((v for v in reached if _is_residual_sum(v, axes)), weightless)
            candidates = [v for v in reached if v in preferred] or residuals or reached
            found.append(max(candidates, key=list(reached).index))
    return found


def add(editor: Editor, values: Iterable[ir.Value]) -> None:
    """Appends each tensor's sums along its last axis to the probe, which is made if need be."""
    graph, wide = editor.model.graph, ir.DataType.FLOAT
    last = editor.constant("probe/last", np.array([-1]))

    def op(op_type: str, *inputs: ir.Value, dtype: ir.DataType | None, **rest: Any) -> ir.Value:
        graph.append(node := editor.node(f"probe/{op_type}", op_type, inputs, dtype, **rest))
        return node.outputs[0]

    parts = [value for value in graph.outputs if value.name == PROBE.name]
    for earlier in parts:
        graph.outputs.remove(earlier)
        earlier.name, earlier.shape = editor.fresh("probe/earlier"), None
    for value in values:
        sums = op("ReduceSum", value, last, dtype=value.dtype)
        sums = sums if value.dtype == wide else op("Cast", sums, dtype=wide, to=wide)
        parts.append(op("Reshape", sums, last, dtype=wide))
    probe = op("Concat", *parts, dtype=wide, axis=0) if parts[1:] else parts[0]
    probe.name, probe.shape = PROBE.name, ir.Shape(PROBE.dims)
    graph.outputs.append(probe)


def add_before_quantizers(model: ir.Model) -> None:
    """Attention in floats can spread a NaN, which the quantizer of its result then drops."""
    keeping, weightless = _keeping_nan(model.graph)
    softmaxes = (node.outputs[0] for node in model.graph if queries.op(node) == "Softmax")
    ends = {*_PRODUCTS, *_QUANTIZERS, *queries.SHAPE_READERS}  # quantized attention has no NaN
    weights = _reached(softmaxes, [node for node in model.graph if queries.op(node) not in ends])
    dropped = list[ir.Value]()
    for mixing in (n for n in keeping if queries.op(n) == "MatMul" and n.inputs[0] in weights):
        near = _quantized(_reached(mixing.outputs, weightless))
        # A projection that stays in floats passes the NaN on to a later quantizer.
        dropped += near or _quantized(_reached(mixing.outputs, keeping))[:1]
    if dropped:
        add(Editor(model), dict.fromkeys(dropped))


def _quantized(values: Iterable[ir.Value]) -> list[ir.Value]:
    return [v for v in values if any(queries.op(n) in _QUANTIZERS for n in queries.consumers(v))]


def _keeping_nan(nodes: Iterable[ir.Node]) -> tuple[list[ir.Node], list[ir.Node]]:
    """The nodes that pass a NaN on, with and without the products among them."""
    keeping = [node for node in nodes if _keeps_nan(node)]
    return keeping, [node for node in keeping if queries.op(node) not in _PRODUCTS]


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

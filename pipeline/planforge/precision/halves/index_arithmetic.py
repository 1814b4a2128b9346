"""Arithmetic on positions and coordinates, which needs more digits than a 16-bit float has.

FP16 cannot count past 2048, nor BF16 past 256. Calibration on short samples does not show that.
"""

import onnx_ir as ir

from planforge.graph import queries

_PRODUCTS = {"MatMul", "Gemm", "Einsum"}
_ARITHMETIC = (
    queries.MOVEMENT
    | _PRODUCTS
    | set(
        "Abs Add AffineGrid Cast CastLike Ceil Clip CumSum Div Exp Floor Log Max Min Mod Mul Neg "
        "Pow Range Reciprocal ReduceMax ReduceMin ReduceSum Round ScatterND Sqrt Sub Sum".split()
    )
)
_ANGLES = {"Sin", "Cos", "Tan"}
_SAMPLERS = {"GridSample", "RoiAlign"}  # their second input holds coordinates
_ORDERINGS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_NARROWEST_LAYER = 16  # a product with a thinner matrix applies frequencies or a transform


def find(model: ir.Model) -> dict[ir.Node, str]:
    """Node -> why it must stay FP32."""
    plain, counted = _origins(model)
    positional, both = plain | counted, plain & counted
    found: dict[ir.Node, str] = {}
    for node in model.graph.all_nodes():
        op, inputs = queries.op(node), queries.present_inputs(node)
        if op in _ANGLES and inputs[0] in positional:
            what, nodes = "angle", {node} | _leading_to(inputs, positional)
        elif op in _SAMPLERS:
            what, nodes = "coordinates", {node} | _leading_to(inputs[1:2], None)
        elif _decides_an_index(node):
            what, nodes = "index", _leading_to(inputs, both)
        else:
            continue
        for member in nodes:
            found.setdefault(member, f"it needs all the digits of the {what} at {node.name}")
    # What follows from shapes alone is never lowered.
    return {node: found[node] for node in queries.data_nodes(model) if node in found}


def _origins(model: ir.Model) -> tuple[set[ir.Value], set[ir.Value]]:
    """The values that have passed through no layer, and those that a count has gone into."""
    plain = {v for graph in model.graphs() for v in (*graph.inputs, *graph.initializers.values())}
    counted: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        floats = [value for value in queries.present_inputs(node) if queries.is_float(value)]
        if floats and not _is_arithmetic(node):
            continue
        if plain.issuperset(floats):
            plain.update(node.outputs)
        if _counts(node) or not counted.isdisjoint(floats):
            counted.update(node.outputs)
    return plain, counted


def _counts(node: ir.Node) -> bool:
    if queries.op(node) in ("Cast", "CastLike"):
        return _is_integer(queries.present_inputs(node)[0])
    return queries.op(node) in ("Range", "CumSum")


def _is_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()


def _is_arithmetic(node: ir.Node) -> bool:
    if queries.op(node) in _PRODUCTS:
        stored = (v.const_value for v in queries.present_inputs(node)[:2])
        return all(
            weight is None or min(weight.shape.numpy()[-2:]) < _NARROWEST_LAYER for weight in stored
        )
    return queries.op(node) in _ARITHMETIC


def _decides_an_index(node: ir.Node) -> bool:
    if queries.op(node) in _ORDERINGS:  # one count against another, as when a length makes a mask
        return all(queries.scalar(value) is None for value in node.inputs)
    return queries.op(node) == "Cast" and _is_integer(node.outputs[0])


def _leading_to(values: list[ir.Value], within: set[ir.Value] | None) -> set[ir.Node]:
    """The float arithmetic that makes `values`, as far back as its results are `within` a set."""
    nodes: set[ir.Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.producer()
        follows = queries.is_float(value) and (within is None or value in within)
        if follows and node and node not in nodes and _is_arithmetic(node):
            nodes.add(node)
            pending += queries.present_inputs(node)
    return nodes

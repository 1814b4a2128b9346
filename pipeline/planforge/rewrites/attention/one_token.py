from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir
from onnx_ir.passes import common

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.rewrites.rewrite import Rewrite
from planforge.routes.knob import FIRST_GUESS
from planforge.shapes.packing import PLACES

_ELEMENTWISE = frozenset(
    "Add Cast Clip Div Erf Gelu Identity Mul Pow Reciprocal Relu Sigmoid Sqrt Sub Tanh".split()
)


@dataclass(frozen=True)
class Tail:
    """The nodes that treat each token apart, and whose other tokens nothing reads."""

    pick: ir.Node
    depth: int  # the token axis, counted from the end as broadcasting does
    nodes: list[ir.Node]
    entries: list[tuple[ir.Node, int]]  # their inputs that come from elsewhere
    lookup: ir.Node | None = None  # of packed rows, which `pick` has flattened for it


def _tails(model: ir.Model) -> Iterator[Tail]:
    for node in list(model.graph):
        # Any other index would be out of range in an operand that is broadcast at run time.
        if queries.op(node) == "Gather" and queries.scalar(node.inputs[1]) in (0, -1):
            rank = _rank(node.inputs[0])
            depth = rank - node.attributes.get_int("axis", 0) % rank if rank else 0
            tail = _tail(model.graph, node, depth) if depth > 1 else None
            if tail and any(queries.op(member) == "MatMul" for member in tail.nodes):
                yield tail
        if flatten := _flattened_rows(node):
            tail = _tail(model.graph, flatten, 2)
            are_rows = all(_rank(reader.inputs[slot]) == 3 for reader, slot in tail.entries)
            if are_rows and any(queries.op(member) == "MatMul" for member in tail.nodes):
                yield replace(tail, lookup=node)


def _flattened_rows(node: ir.Node) -> ir.Node | None:
    """The reshape of packed rows, if this node alone reads it, for one token of each sequence."""
    places = queries.made_by(node.inputs[1], "Gather") if queries.op(node) == "Gather" else None
    if places is None or queries.present_inputs(places)[0].name != PLACES:
        return None
    flatten = queries.made_by(node.inputs[0], "Reshape")
    is_alone = flatten and len(flatten.outputs[0].uses()) == 1
    return flatten if flatten and is_alone and _rank(flatten.inputs[0]) == 3 else None


class OneToken(Rewrite):
    """If the head reads only the first or last token, skip the others after the last attention."""

    name, order = "one_token", 60
    offers = dict.fromkeys(("compiler", "gpu", "cpu"), FIRST_GUESS)

    def rewrite(self, editor: Editor) -> None:
        for tail in _tails(editor.model):
            _narrow(editor, tail)


def _narrow(editor: Editor, tail: Tail) -> None:
    if tail.lookup:
        index = queries.present_inputs(tail.lookup)[1]
    else:
        position = queries.constant(tail.pick.inputs[1])
        assert position is not None
        index = editor.constant(f"{tail.pick.name}/token", position.reshape(1))
    narrowed: dict[ir.Value, ir.Value] = {}
    for reader, slot in tail.entries:
        whole = reader.inputs[slot]
        assert whole is not None and whole.shape is not None
        if whole.shape[-tail.depth] == 1:
            continue
        if whole not in narrowed:
            name, axis = f"{whole.name}/token", len(whole.shape) - tail.depth
            source = whole
            if queries.op(reader) == "QuantizeLinear" and _from_quantized_attention(whole):
                # It fuses only if its result is quantized at once. Doing so twice changes nothing.
                scale, zero = queries.present_inputs(reader)[1], queries.input_at(reader, 2)
                source = editor.quantize_dequantize(whole, scale, zero)
            if tail.lookup:
                flatten = editor.node(f"{name}s", "Flatten", [source], whole.dtype, axis=2)
                source, axis = editor.after_definition(source, flatten), 0
            gather = editor.node(name, "Gather", [source, index], whole.dtype, axis=axis)
            narrowed[whole] = editor.after_definition(source, gather)
        reader.replace_input_with(slot, narrowed[whole])
    for node in tail.nodes:
        node.outputs[0].shape = None
    if tail.lookup:
        tail.lookup.outputs[0].replace_all_uses_with(queries.present_inputs(tail.pick)[0])
        common.TopologicalSortPass()(editor.model)  # the places are now read earlier


def _from_quantized_attention(value: ir.Value) -> bool:
    """Whether one quantizer is all that reads it, too."""
    alone, node = queries.sole_consumer(value) is not None, value.producer()
    while node is not None and queries.op(node) in ("Reshape", "Transpose"):
        node = queries.present_inputs(node)[0].producer()
    for op_type in ("MatMul", "DequantizeLinear", "QuantizeLinear"):
        fits = node is not None and queries.op(node) == op_type
        node = queries.present_inputs(node)[0].producer() if node and fits else None
    return alone and queries.op(node) == "Softmax"


def _rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def _tail(graph: ir.Graph, pick: ir.Node, depth: int) -> Tail:
    nodes, wanted = list[ir.Node](), {(pick, 0): None}
    for node in reversed(graph):
        uses = [(reader, slot) for value in node.outputs for reader, slot in value.uses()]
        only_wanted = bool(uses) and all(use in wanted for use in uses)
        is_inner = len(node.outputs) == 1 and not node.outputs[0].is_graph_output()
        if only_wanted and is_inner and (slots := _token_inputs(node, depth)):
            nodes.append(node)
            for use in uses:
                del wanted[use]
            wanted |= dict.fromkeys((node, slot) for slot in slots)
    return Tail(pick, depth, nodes, list(wanted))


def _token_inputs(node: ir.Node, depth: int) -> list[int]:
    """Those that have the token axis. None, if the node mixes tokens or might."""
    ranks = {slot: _rank(value) for slot, value in enumerate(node.inputs) if value is not None}
    if None in ranks.values():
        return []
    slots = [slot for slot, rank in ranks.items() if (rank or 0) >= depth]
    rank = ranks.get(0) or 1
    match queries.op(node):
        case "MatMul":
            return [0] if ranks[1] == 2 else []
        case "QuantizeLinear" | "DequantizeLinear":
            return [0] if queries.scalar(node.inputs[1]) is not None else []
        case "Slice":  # PyTorch exports the colon of `x[:, 0]`
            cut = queries.constant(queries.input_at(node, 3))
            return [0] if cut is not None and depth not in rank - cut % rank else []
        case "LayerNormalization":
            return slots if rank - node.attributes.get_int("axis", -1) % rank < depth else []
        case "ReduceMean":
            axes = queries.reduced_axes(node)
            within = bool(axes) and all(rank - axis % rank < depth for axis in axes)
            keeps_rank = node.attributes.get_int("keepdims") != 0
            return [0] if within and keeps_rank else []
    return slots if queries.op(node) in _ELEMENTWISE else []

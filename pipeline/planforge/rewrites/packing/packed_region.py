"""Which nodes work on packed rows. All others keep the batch as it was given."""

import onnx_ir as ir

from planforge.errors import PlanforgeError
from planforge.graph import queries
from planforge.rewrites.packing.token_axes import BATCH, TOKENS, TokenAxes
from planforge.rewrites.packing.token_choices import choices

_WEIGHS = frozenset({"Gemm", "LayerNormalization", "MatMul"})


class Declined(PlanforgeError):
    """The graph cannot be packed. The message says why, and is no sentence of its own."""


def find_mask(model: ir.Model) -> ir.Value:
    """The [batch, sequence] input that reaches a softmax through no weights or normalization.

    A second one, of any shape, could hide all of a text, and the softmax would then read the rest.
    """
    reached = {value: {value} for value in model.graph.inputs if not _is_one_float(value)}
    found, weighted = set[ir.Value](), set[ir.Value]()
    for node in model.graph:
        if (kind := queries.op(node)) in queries.SHAPE_READERS:
            continue
        sources = {source for v in node.inputs if v for source in reached.get(v, ())}
        is_weighted = not weighted.isdisjoint(node.inputs)
        # A product of two inputs, such as of one-hot groups, can be a mask.
        is_of_inputs = not is_weighted and all(v and reached.get(v) for v in node.inputs)
        if kind == "Softmax":
            found |= sources
        elif kind in _WEIGHS and not (kind == "MatMul" and is_of_inputs):
            is_weighted = True
        else:
            reached |= dict.fromkeys(node.outputs, sources)
        if is_weighted:
            weighted.update(node.outputs)
    if not found and any(queries.op(node) == "Attention" for node in model.graph):
        raise Declined("its attention is one op. Export it at opset 22 or lower")
    if len(found) > 1:
        names = " and ".join(sorted(repr(value.name) for value in found))
        raise Declined(f"{names} each reach a softmax as a mask would, and only one input may")
    if not any(len(value.shape or ()) == 2 for value in found):
        raise Declined("its attention is not masked by one input of shape [batch, sequence]")
    return found.pop()


def _is_one_float(value: ir.Value) -> bool:
    """Such as a temperature."""
    return queries.is_float(value) and value.shape is not None and all(d == 1 for d in value.shape)


def region(model: ir.Model, mask: ir.Value, axes: TokenAxes) -> list[ir.Node]:
    """In the graph's order."""
    graph = model.graph
    attending = {node for node in graph if axes.attends(node)}
    if not attending:
        raise Declined("no self-attention was found in it")
    needed, mixed = ancestors(attending), _descendants(attending)
    data, inside = set(queries.data_nodes(model)), set[ir.Node]()
    chosen = choices(model, mask, mixed, axes)
    _check_head([node for node in graph if node in mixed and node not in needed], chosen, axes)

    def is_foreign(value: ir.Value) -> bool:
        source = value.producer()
        if source in mixed:
            return source not in inside
        is_unfollowed = value not in axes.of and (source in data or value.is_graph_input())
        return is_unfollowed or value in chosen

    for node in graph:
        foreign = [value for value in queries.present_inputs(node) if is_foreign(value)]
        is_followed = node.outputs[0] in axes.of
        if node in needed and node in mixed:
            if not is_followed or any(value.producer() in mixed for value in foreign):
                raise Declined(f"node {node.name!r} ({node.op_type}) may mix tokens")
            inside.add(node)
        # After the last attention, the mask and the ids pool or blank, so must meet the padding.
        elif is_followed and (node in needed or not foreign):
            inside.add(node)
    # What comes before any attention can give the padding its true values, if they are read.
    for node in reversed(graph):
        readers = (reader for value in node.outputs for reader in queries.consumers(value))
        is_read = any(v.is_graph_output() for v in node.outputs) or not inside.issuperset(readers)
        # A head may flatten the batch to pick tokens from it, which it must do with the padding.
        is_merged = not {(BATCH,), (TOKENS,)} <= {*axes.of.get(node.outputs[0], ())}
        if is_read and (node not in mixed or (is_merged and node not in needed)):
            inside.discard(node)
    return [node for node in graph if node in inside]


def _check_head(head: list[ir.Node], chosen: set[ir.Value], axes: TokenAxes) -> None:
    """Ids may act on each token's own result, but not on which tokens make up another."""
    steered = set(chosen)
    for node in head:
        if queries.op(node) in queries.SHAPE_READERS or steered.isdisjoint(node.inputs):
            continue
        if node.outputs[0] not in axes.of:
            raise Declined(
                f"its head chooses tokens by another input than the mask, in node {node.name!r}"
            )
        steered.update(node.outputs)


def ancestors(nodes: set[ir.Node], through: frozenset[str] | None = None) -> set[ir.Node]:
    """With the nodes themselves. It goes back `through` these ops, or all that read values."""
    found, pending = set(nodes), list(nodes)
    while pending:
        for source in pending.pop().predecessors():
            kind = queries.op(source)
            is_passed = kind not in queries.SHAPE_READERS if through is None else kind in through
            if is_passed and source not in found:
                found.add(source)
                pending.append(source)
    return found


def _descendants(nodes: set[ir.Node]) -> set[ir.Node]:
    found, pending = set(nodes), list(nodes)
    while pending:
        readers = {reader for value in pending.pop().outputs for reader in queries.consumers(value)}
        pending += readers - found
        found |= readers
    return found

from collections.abc import Iterator

import onnx_ir as ir

from planforge.graph import attention, bounds, queries
from planforge.graph.edit import Editor
from planforge.graph.sizes import Sizes
from planforge.rewrites.rewrite import ON_GPUS, Rewrite

_ELEMENTWISE = frozenset({"And", "Cast", "Mul", "Not", "Sub", "Where"})


class LeanMasks(Rewrite):
    """Drop an attention mask that is zero, and leave a mask's repeated rows to broadcasting.

    A fused attention kernel reads the whole mask for each head.
    """

    name, order, offers = "lean_masks", 30, ON_GPUS

    def rewrite(self, editor: Editor) -> None:
        known, sites = bounds.Analysis(), list(_masked(editor.model))
        lean = _lean_tensors(editor, [mask for _, _, mask in sites], known)
        if lean or any(known.of(mask) == (0, 0) for _, _, mask in sites):
            for softmax, scores, mask in sites:
                _remask(editor, softmax, scores, mask, lean.get(mask, mask), known)


def _lean_tensors(
    editor: Editor, masks: list[ir.Value], known: bounds.Analysis
) -> dict[ir.Value, ir.Value]:
    lean: dict[ir.Value, ir.Value] = {}
    for node in _makers(editor.model, masks):
        result, inputs = node.outputs[0], queries.present_inputs(node)
        if source := _without_repeats(node, known):
            lean[result] = lean.get(source, source)
        elif any(value in lean for value in inputs):
            inputs = [lean.get(value, value) for value in inputs]
            lean[result] = editor.before(
                node, node.op_type, *inputs, dtype=result.dtype, **node.attributes
            )
    return lean


def _remask(
    editor: Editor,
    softmax: ir.Node,
    scores: ir.Value,
    mask: ir.Value,
    lean: ir.Value,
    known: bounds.Analysis,
) -> None:
    guarded = attention.nan_guard(softmax.outputs[0])
    if guarded and attention.leaves_finite(mask, known):
        for reader, index in list(guarded.uses()):
            reader.replace_input_with(index, softmax.outputs[0])
    if known.of(mask) != (0, 0):
        scores = editor.before(softmax, "Add", scores, lean)
        added = queries.present_inputs(softmax)[0]
        scores.type, scores.shape = added.type, added.shape
    softmax.replace_input_with(0, scores)


def _makers(model: ir.Model, masks: list[ir.Value]) -> list[ir.Node]:
    """The nodes that make `masks` element by element, in the graph's order."""
    pending, found = list(masks), set()
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found and queries.op(node) in {"Expand", *_ELEMENTWISE}:
            found.add(node)
            pending += queries.present_inputs(node)[: 1 if node.op_type == "Expand" else None]
    return [node for node in model.graph.all_nodes() if node in found]


def _masked(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Value, ir.Value]]:
    """Each softmax with its scores, and a mask that is added without making them any larger."""
    sizes = Sizes(model)
    for softmax in [node for node in model.graph.all_nodes() if queries.op(node) == "Softmax"]:
        added = queries.made_by(softmax.inputs[0], "Add")
        terms = queries.present_inputs(added) if added else []
        for scores, mask in zip(terms, terms[::-1], strict=True):
            if _is_product(scores) and sizes.covers(scores, mask):
                yield softmax, scores, mask
                break


def _is_product(value: ir.Value) -> bool:
    return queries.made_by(queries.unscaled(value)[0], "MatMul") is not None


def _without_repeats(node: ir.Node, known: bounds.Analysis) -> ir.Value | None:
    """The input whose elements this node only repeats."""
    inputs = queries.present_inputs(node)
    if queries.op(node) == "And":
        pairs = zip(inputs, inputs[::-1], strict=True)
        return next((kept for kept, other in pairs if known.of(other) == (1, 1)), None)
    return inputs[0] if queries.op(node) == "Expand" else None

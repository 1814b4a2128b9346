"""Sizes as constants, or read straight from the model's inputs.

Exporters compute them again from inner tensors. A compiler then cannot tell that two sizes are
equal, and ONNX Runtime copies some from the host to the GPU, which no CUDA graph can capture.
"""

import math

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.graph.input_sizes import InputSizes, is_plain_resize, number
from planforge.graph.sizes import Size
from planforge.rewrites.rewrite import ON_GPUS, Rewrite
from planforge.rewrites.shapes import fixed_sizes, mask_lookups
from planforge.rewrites.shapes.size_vectors import SizeVectors

_SIZE_ARGUMENT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Tile": 1}
_ENDLESS = 2**31 - 1


class LeanShapes(Rewrite):
    """Give reshapes constant targets, and read masks and sizes straight from the inputs."""

    name, order, offers, lowest_opset = "lean_shapes", 22, ON_GPUS, 13

    def rewrite(self, editor: Editor) -> None:
        for node in filter(_changes_nothing, editor.model.graph):
            _skip(node)
        editor.finish()
        sizes, nodes = fixed_sizes.store(editor), list(editor.model.graph)
        has_convs = any(queries.op(node) == "Conv" for node in nodes)
        targets = SizeVectors(editor, sizes, has_convs and self.dialect.kind == "gpu")
        lookups = [found for node in nodes if (found := mask_lookups.at(node, sizes))]
        for node in nodes:
            slot = _SIZE_ARGUMENT.get(queries.op(node))
            if slot is not None and queries.constant(node.inputs[slot]) is None:
                _simplify(editor, node, slot, sizes, targets)
            elif queries.op(node) == "Resize":
                _resize_by_factors(editor, node, sizes)
        for node in nodes:
            _relabel(node, sizes)
        for lookup in lookups:
            mask_lookups.replace(editor, lookup)
        for node in nodes:
            shape = sizes.of(node.outputs[0]) if queries.op(node) in ("Expand", "Reshape") else []
            if shape and shape == sizes.of(queries.present_inputs(node)[0]):
                _skip(node)


def _changes_nothing(node: ir.Node) -> bool:
    """What an exporter writes for a colon in an index, or for an offset of zero."""
    match queries.op(node), [queries.scalar(value) for value in node.inputs[1:]]:
        case "Slice", [0, end, *rest]:
            return (end or 0) >= _ENDLESS and rest[1:] in ([], [1])
        case "Add", _:
            return not queries.is_float(node.outputs[0]) and queries.numbers(node)[1] == 0
        case "Transpose", _:
            return bool(order := queries.order(node)) and list(order) == sorted(order)
    return False


def _skip(node: ir.Node) -> None:
    if not node.outputs[0].is_graph_output():
        node.outputs[0].replace_all_uses_with(queries.present_inputs(node)[0])


def _simplify(
    editor: Editor, node: ir.Node, slot: int, sizes: InputSizes, targets: SizeVectors
) -> None:
    source, given = queries.present_inputs(node)[0], queries.present_inputs(node)[slot]
    wanted = sizes.held(given)
    if node.op_type == "Reshape":
        wanted = [*sizes.of(node.outputs[0])]
        if constant := _constant_target(sizes.of(source), sizes.of(node.outputs[0]), sizes):
            node.attributes.pop("allowzero", None)
            node.replace_input_with(1, editor.constant(f"{node.name}/sizes", np.array(constant)))
            return
    if (target := targets.get(node, wanted)) is not None:
        node.replace_input_with(slot, target)


def _resize_by_factors(editor: Editor, node: ir.Node, sizes: InputSizes) -> None:
    """A target holds the batch size too. Factors that a float holds exactly give the same."""
    source, *_, target = node.inputs
    if source is None or len(node.inputs) < 4 or target is None or not is_plain_resize(node):
        return
    factors = list(map(_factor, sizes.of(source), sizes.held(target)))
    array = np.array(factors, np.float32)
    if factors and queries.constant(target) is None and array.tolist() == factors:
        node.replace_input_with(2, editor.constant(f"{node.name}/factors", array))
        node.replace_input_with(3, None)
        node.resize_inputs(3)


def _factor(old: Size, new: Size | None) -> float:
    if new is None or new == old:
        return math.nan if new is None else 1
    return (number(new) or math.nan) / (number(old) or math.nan)


def _constant_target(before: list[Size], after: list[Size], sizes: InputSizes) -> list[int] | None:
    """0 copies the input's size, and one -1 takes what is left."""
    target = [
        number(size) or (0 if before[axis : axis + 1] == [size] else -1)
        for axis, size in enumerate(after)
    ]
    # A size that is not an input's may be 0, as when nothing is detected. Nothing is left then.
    copied = (size for size, written in zip(after, target, strict=True) if not written)
    room = int(all(size in sizes.sources for size in copied))
    return target if target.count(-1) <= room else None


def _relabel(node: ir.Node, sizes: InputSizes) -> None:
    """So that later rewrites need not prove it again."""
    for value in node.outputs:
        if value.shape is not None and not value.is_graph_output():
            dims = list(value.shape)
            for axis, size in enumerate(sizes.of(value)):
                source, position = sizes.sources.get(size, (value, axis))
                dims[axis] = number(size) or (source.shape or dims)[position]
            value.shape = ir.Shape(dims)

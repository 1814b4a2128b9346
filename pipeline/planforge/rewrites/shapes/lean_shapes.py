"""Sizes as constants, or read straight from the model's inputs.

Exporters compute them again from inner tensors. A compiler then cannot tell that two sizes are
equal, and ONNX Runtime copies some from the host to the GPU, which no CUDA graph can capture.
"""

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.graph.input_sizes import InputSizes, number
from planforge.graph.sizes import Size
from planforge.rewrites.rewrite import ON_GPUS, Rewrite
from planforge.rewrites.shapes import mask_lookups

_SIZE_ARGUMENT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1}


class LeanShapes(Rewrite):
    """Give reshapes constant targets, and read masks and sizes straight from the inputs."""

    name, order, offers, lowest_opset = "lean_shapes", 22, ON_GPUS, 13

    def rewrite(self, editor: Editor) -> None:
        sizes = InputSizes(editor.model)
        targets = _Targets(editor, sizes)
        nodes = list(editor.model.graph)
        lookups = [found for node in nodes if (found := mask_lookups.at(node, sizes))]
        for node in nodes:
            slot = _SIZE_ARGUMENT.get(queries.op(node))
            if slot is not None and queries.constant(node.inputs[slot]) is None:
                _simplify(editor, node, slot, sizes, targets)
        for node in nodes:
            _relabel(node, sizes)
        for lookup in lookups:
            mask_lookups.replace(editor, lookup)
        for node in nodes:
            _skip_if_idle(node, sizes)


class _Targets:
    """Vectors of sizes, each made once from the inputs' shapes."""

    def __init__(self, editor: Editor, sizes: InputSizes) -> None:
        self._editor, self._sources = editor, sizes.sources
        self._made: dict[tuple[Size, ...], ir.Value] = {}

    def get(self, anchor: ir.Node, wanted: list[Size | None]) -> ir.Value | None:
        known = tuple(s for s in wanted if s is not None and (number(s) or s in self._sources))
        return self._make(anchor, known) if wanted and len(known) == len(wanted) else None

    def _make(self, anchor: ir.Node, wanted: tuple[Size, ...]) -> ir.Value:
        editor = self._editor
        if wanted in self._made:
            return self._made[wanted]
        if all(numbers := [number(size) for size in wanted]):
            made = editor.constant(f"{anchor.name}/sizes", np.array(numbers))
        elif len(wanted) > 1:
            parts = [self._make(anchor, (size,)) for size in wanted]
            made = editor.before(anchor, "Concat", *parts, axis=0)
        else:
            source, axis = self._sources[wanted[0]]
            index = editor.constant(f"{anchor.name}/axis", np.array([axis]))
            made = editor.before(anchor, "Gather", editor.before(anchor, "Shape", source), index)
        return self._made.setdefault(wanted, made)


def _simplify(
    editor: Editor, node: ir.Node, slot: int, sizes: InputSizes, targets: _Targets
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


def _skip_if_idle(node: ir.Node, sizes: InputSizes) -> None:
    if queries.op(node) in ("Expand", "Reshape"):
        source, result = queries.present_inputs(node)[0], node.outputs[0]
        if result.shape and sizes.of(source) == sizes.of(result) and not result.is_graph_output():
            result.replace_all_uses_with(source)

"""`mask[rows, columns]` with every row and column in order, as Transformers reads a mask."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.graph.input_sizes import InputSizes
from planforge.graph.sizes import Size

_Counter = tuple[int, Size]  # the axis along which a tensor counts up from zero, and how far


@dataclass(frozen=True)
class Lookup:
    mask: ir.Value  # [rows, columns]
    result: ir.Value  # the same elements, with these axes of size 1 added:
    added_axes: list[int]


def at(node: ir.Node, sizes: InputSizes) -> Lookup | None:
    reader = {"GatherND": _by_pairs, "Gather": _by_offsets}.get(queries.op(node))
    if reader is None or not (found := reader(node, sizes)):
        return None
    (mask, *indices), result = found, node.outputs[0]
    rows, columns = (_counter(index, sizes) for index in indices)
    if rows is None or columns is None or [rows[1], columns[1]] != sizes.of(mask):
        return None
    if rows[0] >= columns[0] or len({len(index.shape or ()) for index in indices}) > 1:
        return None
    spread = {axis: size for axis, size in enumerate(sizes.of(result)) if size}
    if spread != dict([rows, columns]):
        return None
    result = _restored(result, sizes) or result
    added = [axis for axis in range(len(result.shape or ())) if axis not in spread]
    return Lookup(mask, result, added) if added else None


def _restored(value: ir.Value, sizes: InputSizes) -> ir.Value | None:
    """`value` without its last axis, which an exporter drops by way of a flat vector."""
    flat = queries.sole_consumer(value)
    again = queries.sole_consumer(flat.outputs[0]) if flat else None
    if again is None or not queries.op(flat) == queries.op(again) == "Reshape":
        return None
    return again.outputs[0] if [*sizes.of(again.outputs[0]), Size()] == sizes.of(value) else None


def replace(editor: Editor, lookup: Lookup) -> None:
    node = lookup.result.producer()
    assert node is not None
    axes = editor.constant(f"{node.name}/axes", np.array(lookup.added_axes))
    editor.supersede(lookup.result, editor.before(node, "Unsqueeze", lookup.mask, axes))


def _by_pairs(gather: ir.Node, sizes: InputSizes) -> tuple[ir.Value, ...] | None:
    pairs = queries.made_by(gather.inputs[1], "Concat")
    if pairs is None or len(pairs.inputs) != 2 or gather.attributes.get_int("batch_dims"):
        return None
    last = (-1, len(pairs.outputs[0].shape or ()) - 1)
    mask, indices = queries.present_inputs(gather)[0], queries.present_inputs(pairs)
    single = all(index.shape and index.shape[-1] == 1 for index in indices)
    return (mask, *indices) if single and pairs.attributes.get_int("axis") in last else None


def _by_offsets(gather: ir.Node, sizes: InputSizes) -> tuple[ir.Value, ...] | None:
    """`flat[columns + rows * width]`"""
    flat = queries.made_by(gather.inputs[0], "Flatten")
    offsets = queries.made_by(gather.inputs[1], "Add")
    if not (flat and offsets) or gather.attributes.get_int("axis"):
        return None
    mask, terms = queries.present_inputs(flat)[0], queries.present_inputs(offsets)
    for columns, starts in zip(terms, terms[::-1], strict=True):
        if (product := queries.made_by(starts, "Mul")) and flat.attributes.get_int("axis") == 2:
            rows, width = queries.present_inputs(product)
            if sizes.held(width) == sizes.of(mask)[1:]:
                return mask, rows, columns
    return None


def _counter(value: ir.Value, sizes: InputSizes) -> _Counter | None:
    if (array := queries.constant(value)) is not None:
        counts = array.size in array.shape and (array.reshape(-1) == np.arange(array.size)).all()
        counts = counts and array.size > 1
        return (array.shape.index(array.size), Size([array.size])) if counts else None
    node = value.producer()
    inputs = queries.present_inputs(node) if node else []
    if queries.op(node) == "Range":
        whole = (queries.scalar(inputs[0]), queries.scalar(inputs[2])) == (0, 1)
        return (0, sizes.of(value)[0]) if whole and value.shape else None
    if queries.op(node) not in ("Expand", "Unsqueeze") or not (inputs[0].shape and value.shape):
        return None
    inner, rank = _counter(inputs[0], sizes), len(value.shape)
    if inner is None:
        return None
    if queries.op(node) == "Expand":
        return inner[0] + rank - len(inputs[0].shape), inner[1]
    added = queries.constant(inputs[1]) if inputs[1:] else None
    kept = [] if added is None else [axis for axis in range(rank) if axis not in added % rank]
    return (kept[inner[0]], inner[1]) if kept else None

"""The nodes that move a tensor between the padded batch and the packed rows.

No size is ever used as data, as ONNX Runtime would then copy it from the host in every run, and
could not capture a CUDA graph.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from planforge.graph.edit import Editor
from planforge.rewrites.packing.packed_region import Declined
from planforge.rewrites.packing.token_axes import BATCH, KEYS, TOKENS, Axes, Axis, has, is_fixed
from planforge.shapes import packing
from planforge.shapes.signature import Shape


class SlotMoves:
    """It appends its nodes to the graph, which must be sorted afterwards."""

    def __init__(self, editor: Editor, mask: ir.Value) -> None:
        assert mask.shape is not None
        self._editor, self._made = editor, dict[object, ir.Value]()
        shape = ir.Shape([len(packing.PLANES), packing.ROWS, mask.shape[1]])
        self._slots = ir.val(packing.SLOTS, ir.DataType.INT32, shape)
        self.places = ir.val(packing.PLACES, ir.DataType.INT32, mask.shape.copy())
        editor.model.graph.inputs.extend([self._slots, self.places])

    def op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        """The same node is made only once, so the layers share their masks and positions."""
        key = (op_type, inputs, repr(attributes))
        if key not in self._made:
            node = self._editor.node(f"packing/{op_type}", op_type, inputs, **attributes)
            self._editor.model.graph.append(node)
            self._made[key] = node.outputs[0]
        return self._made[key]

    def constant(self, content: Any, dtype: Any = np.int64) -> ir.Value:
        key = (repr(content), np.dtype(dtype))
        if key not in self._made:
            self._made[key] = self._editor.constant("packing/constant", np.array(content, dtype))
        return self._made[key]

    def plane(self, index: int) -> ir.Value:
        return self.op("Gather", self._slots, self.constant(index), axis=0)

    def sizes(self, entries: Sequence[Axis | int], packed: bool = True) -> ir.Value:
        """A shape, in which the batch is the number of rows if it is `packed`."""
        numbers = [
            e if isinstance(e, int) else _number(e) if is_fixed(e) else None for e in entries
        ]
        if None not in numbers:
            return self.constant(numbers)
        parts = (
            self.constant([number]) if isinstance(entry, int) else self._size(entry, packed)
            for entry, number in zip(entries, numbers, strict=True)
        )
        return self.op("Concat", *parts, axis=0)

    def _size(self, axis: Axis, packed: bool) -> ir.Value:
        source, first = (self._slots, 1) if packed else (self.places, 0)
        terms = [
            self.op("Gather", self.op("Shape", source), self.constant([first + (name != BATCH)]))
            for name in axis
            if isinstance(name, str)
        ]
        if _number(axis) > 1 or not terms:
            terms.append(self.constant([_number(axis)]))
        while len(terms) > 1:
            terms.append(self.op("Mul", terms.pop(), terms.pop()))
        return terms[0]

    def packed(self, value: ir.Value, shape: Shape, full: Axes) -> ir.Value:
        """`value`, which broadcasts to `full` in the padded batch, so that it does in the rows."""
        missing = len(full) - len(shape)
        shape = (1,) * missing + shape
        own = tuple(axis if size > 1 else () for axis, size in zip(full, shape, strict=True))
        if all(map(is_fixed, own)):
            return value
        if missing:
            value = self.op("Unsqueeze", value, self.constant(list(range(missing))))
        names = [name for name in (TOKENS, KEYS) if has(own, name)] or [TOKENS]
        order = _order(value, full, [BATCH, *names])
        rest = [shape[index] for index in order[1 + len(names) :]]
        keys: list[Axis] = [(KEYS,)] * (len(names) - 1)
        flat = self.op("Reshape", self._turned(value, order), self.sizes([-1, *keys, *rest]))
        plane = packing.TOKEN if has(own, BATCH) else packing.POSITION
        if not has(own, names[0]):  # one value for each sequence. Empty slots take the last
            plane = packing.SEQUENCE
        rows = self.op("Gather", flat, self.plane(plane), axis=0)
        if keys:
            ones = self.constant([1, *range(3, 3 + len(rest))])
            columns = self.op("Unsqueeze", self.plane(packing.POSITION), ones)
            columns = self.op("Expand", columns, self.sizes([1, *keys, 1, *rest]))
            rows = self.op("GatherElements", rows, columns, axis=2)
        return self._turned(rows, np.argsort(order).tolist())

    def unpacked(self, value: ir.Value, axes: Axes, places: ir.Value) -> ir.Value:
        """Padding gets the values of a token of its own sequence."""
        order = _order(value, axes, [BATCH, TOKENS])
        if has(axes, KEYS):
            raise Declined(f"attention's {value.name!r} is read outside of it")
        sizes = self.sizes([-1, *(axes[index] for index in order[2:])])
        flat = self.op("Reshape", self._turned(value, order), sizes)
        return self._turned(self.op("Gather", flat, places, axis=0), np.argsort(order).tolist())

    def same_sequence(self, scores: ir.Value, axes: Axes) -> ir.Value:
        """Whether a query may see a key, in a shape that broadcasts to `scores`."""
        first, *heads = axes[:-2] or [()]
        if axes[-2:] != ((TOKENS,), (KEYS,)) or first[:1] != (BATCH,):
            raise Declined(f"{scores.name!r} is not of shape [batch, heads, queries, keys]")
        ones = list(range(1, 1 + len(heads) + len(first[1:])))
        query, key = (
            self.op("Unsqueeze", self.plane(plane), self.constant([*ones, len(ones) + last]))
            for plane, last in ((packing.SEQUENCE, 2), (packing.KEY, 1))
        )
        same = self.op("Equal", query, key)
        if first[1:]:  # the heads are part of the batch
            same = self.op("Expand", same, self.constant([1, *first[1:], *[1] * len(axes[1:])]))
            same = self.op("Reshape", same, self.sizes([-1, *[1] * len(heads), *axes[-2:]]))
        return same

    def _turned(self, value: ir.Value, order: list[int]) -> ir.Value:
        return value if order == sorted(order) else self.op("Transpose", value, perm=order)


def _number(axis: Axis) -> int:
    return math.prod(factor for factor in axis if isinstance(factor, int))


def _order(value: ir.Value, axes: Axes, names: list[str]) -> list[int]:
    """The transposition that puts these axes first."""
    if any((name,) not in axes for name in names):
        raise Declined(f"{value.name!r} has its batch or its tokens merged with another axis")
    first = [axes.index((name,)) for name in names]
    return [*first, *(index for index in range(len(axes)) if index not in first)]

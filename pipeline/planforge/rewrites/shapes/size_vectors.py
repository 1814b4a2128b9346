"""Tensors that hold sizes, each made once and straight from the model's inputs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from planforge.graph.edit import Editor
from planforge.graph.input_sizes import InputSizes, number
from planforge.graph.sizes import Size


class SizeVectors:
    """With `by_example`, a vector is the shape of a small tensor, and takes no arithmetic.

    Channels-last, ONNX Runtime does arithmetic on sizes on the GPU, and copies them both ways.
    """

    def __init__(self, editor: Editor, sizes: InputSizes, by_example: bool) -> None:
        self._editor, self._sources, self._by_example = editor, sizes.sources, by_example
        self._made: dict[tuple[Size, ...], ir.Value] = {}

    def get(self, anchor: ir.Node, wanted: Sequence[Size | None]) -> ir.Value | None:
        """None unless each size is a number or an input's. Ask in the order of the nodes."""
        known = tuple(s for s in wanted if s is not None and (number(s) or s in self._sources))
        return self._get(anchor, known) if wanted and len(known) == len(wanted) else None

    def _get(self, anchor: ir.Node, wanted: tuple[Size, ...]) -> ir.Value:
        if wanted not in self._made:
            self._made[wanted] = self._make(anchor, wanted)
        return self._made[wanted]

    def _make(self, anchor: ir.Node, wanted: tuple[Size, ...]) -> ir.Value:
        editor, dynamic = self._editor, [size for size in wanted if not number(size)]
        if not dynamic:
            return self._constant(anchor, [number(size) for size in wanted])
        source, axis = self._sources[dynamic[0]]
        if self._by_example and len(dynamic) == 1:
            return editor.before(anchor, "Shape", self._example(anchor, wanted, source, axis))
        if len(wanted) > 1:
            parts = [self._get(anchor, (size,)) for size in wanted]
            return editor.before(anchor, "Concat", *parts, axis=0)
        shape = editor.before(anchor, "Shape", source)
        return editor.before(anchor, "Gather", shape, self._constant(anchor, [axis]))

    def _example(
        self, anchor: ir.Node, wanted: tuple[Size, ...], source: ir.Value, axis: int
    ) -> ir.Value:
        editor, numbers = self._editor, [number(size) for size in wanted]
        if others := [other for other in range(len(source.shape or ())) if other != axis]:
            cuts = ([0] * len(others), [1] * len(others), others)
            operands = [self._constant(anchor, cut) for cut in cuts]
            source = editor.before(anchor, "Slice", source, *operands, dtype=source.dtype)
        line = editor.reshaped(anchor, source, *(1 if count else -1 for count in numbers))
        if set(numbers) <= {1, None}:
            return line
        return editor.before(
            anchor, "Expand", line, self._constant(anchor, [count or 1 for count in numbers])
        )

    def _constant(self, anchor: ir.Node, numbers: Sequence[int | None]) -> ir.Value:
        return self._editor.constant(f"{anchor.name}/sizes", np.array(numbers, np.int64))

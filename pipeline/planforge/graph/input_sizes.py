"""Inner tensors' sizes, traced as far as can be to the sizes of the model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from planforge.graph.sizes import Element, Size, Sizes


@dataclass(frozen=True)
class _AtMost:
    """The size of a table's first rows. Broadcast with the number asked for, it is that number."""

    asked: Size
    table: Size


class InputSizes(Sizes):
    """It proves more than `Sizes`, which decides the graphs of stored routes and so stays as is."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self.sources: dict[Size, tuple[ir.Value, int]] = {}
        for value in model.graph.inputs:
            for axis, size in enumerate(self.of(value)):
                self.sources.setdefault(size, (value, axis))

    def held(self, value: ir.Value) -> list[Size | None]:
        """The sizes that a tensor holds. None stands for one that is unknown, or below 1."""
        return [
            (Size({size} - {1}) if size > 0 else None) if isinstance(size, int) else size
            for size in self._values(value)
        ]

    def _result(self, node: ir.Node, inputs: list[ir.Value]) -> Sequence[Element]:
        if node.op_type == "Slice" and inputs[0].shape is not None:
            return self._sliced(node, inputs)
        if node.op_type == "Concat" and all(value.shape is not None for value in inputs):
            sizes: list[Element] = [*self.of(inputs[0])]
            sizes[node.attributes.get_int("axis", 0)] = None
            return sizes
        made = super()._result(node, inputs)
        if node.op_type == "Reshape" and made:
            return self._reshaped(node, inputs, made)
        return [_simplified(size) if isinstance(size, frozenset) else size for size in made]

    def _sliced(self, node: ir.Node, inputs: list[ir.Value]) -> Sequence[Element]:
        parts = [self._values(value) for value in inputs[1:]]
        if None in node.inputs or len(parts) < 3 or any(len(part) != 1 for part in parts):
            return ()
        (start,), (end,), (axis,), *step = parts
        if not isinstance(axis, int):
            return ()
        before = self.of(inputs[0])
        sizes: list[Element] = [*before]
        sizes[axis] = None
        if start == 0 and isinstance(end, frozenset) and step in ([], [[1]]):
            sizes[axis] = Size([_AtMost(end, before[axis])])
        return sizes

    def _reshaped(
        self, node: ir.Node, inputs: list[ir.Value], made: Sequence[Element]
    ) -> Sequence[Element]:
        """Settles a -1 where the sizes that are not numbers are the same on both sides."""
        if list(made).count(None) != 1 or -1 not in self._values(inputs[1]):
            return made
        before, after = self.of(inputs[0]), [size for size in self.held(inputs[1]) if size]
        total = 1
        for size in before:
            if size in after:
                after.remove(size)
            elif (count := number(size)) is None:
                return made
            else:
                total *= count
        for size in after:
            if not (count := number(size)) or total % count:
                return made
            total //= count
        return [total if size is None else size for size in made]


def number(size: Size) -> int | None:
    first = next(iter(size), 1)
    return first if isinstance(first, int) and len(size) < 2 else None


def _simplified(size: Size) -> Size:
    return Size(part for part in size if not (isinstance(part, _AtMost) and part.asked <= size))

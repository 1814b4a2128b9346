"""Inner tensors' sizes, traced as far as can be to the sizes of the model's inputs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from planforge.graph import queries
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
        if node.op_type == "Resize" and inputs[0].shape is not None:
            return self._resized(node, inputs[0])
        if node.op_type == "Tile" and inputs[0].shape is not None:
            return list(map(_product, self.of(inputs[0]), self.held(inputs[1])))
        if node.op_type == "Flatten" and inputs[0].shape is not None:
            before, axis = self.of(inputs[0]), node.attributes.get_int("axis", 1)
            return [_product(*before[:axis]), _product(*before[axis:])]
        made = super()._result(node, inputs)
        if node.op_type == "Reshape" and made:
            return self._reshaped(node, inputs, made)
        return [_simplified(size) if isinstance(size, frozenset) else size for size in made]

    def _resized(self, node: ir.Node, source: ir.Value) -> Sequence[Element]:
        _, _, scales, target = (*node.inputs, None, None, None)[:4]
        if not is_plain_resize(node):
            return ()
        if target is not None:
            return self.held(target)
        factors = queries.constant(scales)
        pairs = zip(self.of(source), () if factors is None else factors.flat, strict=False)
        return [size if factor == 1 else None for size, factor in pairs]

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
        """Settles a -1 that comes to a number, or to one of the source's sizes."""
        before, target = self.of(inputs[0]), self._values(inputs[1])
        if list(target).count(-1) != 1:
            return made
        sizes = self.held(inputs[1])
        for axis, size in enumerate(before[: len(target)]):
            if target[axis] == 0 and not node.attributes.get_int("allowzero"):
                sizes[axis] = size
        given = [size for size in sizes if size is not None]
        if len(given) != len(sizes) - 1:
            return made
        (total, left), (taken, used) = _factors(before), _factors(given)
        rest = list((left - used).elements())
        if used - left or total % taken or len(rest) + (total != taken) > 1:
            return made
        return [next(iter(rest), total // taken) if size is None else size for size in sizes]


def _factors(sizes: Sequence[Size]) -> tuple[int, Counter[Size]]:
    """The product of those that are numbers, and the others."""
    total = math.prod(number(size) or 1 for size in sizes)
    return total, Counter(size for size in sizes if not number(size))


def number(size: Size) -> int | None:
    first = next(iter(size), 1)
    return first if isinstance(first, int) and len(size) < 2 else None


def is_plain_resize(node: ir.Node) -> bool:
    """Its target or its factors alone give each size of its result."""
    policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
    mode = node.attributes.get_string("coordinate_transformation_mode")
    return "axes" not in node.attributes and policy == "stretch" and mode != "tf_crop_and_resize"


def _product(*sizes: Size | None) -> Element:
    """None unless it is a number, or all sizes but one are 1."""
    factors = [size for size in sizes if size != Size()]
    numbers = [number(size) or 0 if size else 0 for size in factors]
    return factors[0] if len(factors) == 1 else math.prod(numbers) or None


def _simplified(size: Size) -> Size:
    return Size(part for part in size if not (isinstance(part, _AtMost) and part.asked <= size))

"""Proofs that one size equals another, or broadcasts into it, for any input that the model takes.

ONNX's inference gives a new name to each size that it loses track of. Here such a name is traced
to the sizes that were broadcast to make it. The empty set is a size of 1.
"""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from planforge.graph import bounds, queries

Size = frozenset[object]
Element = int | Size | None  # of a tensor that holds a shape
_BROADCASTING = frozenset(
    "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul Or Pow Sub Where".split()
)


class Sizes:
    def __init__(self, model: ir.Model) -> None:
        self._bounds = bounds.Analysis()
        self._traced: dict[object, Size] = {}
        self._elements: dict[ir.Value, Sequence[Element]] = {}
        for value in model.graph.inputs:
            self.of(value)  # so that no node redefines an input's size
        for node in model.graph.all_nodes():
            if queries.op(node) and (result := node.outputs[0]).shape is not None:
                made = self._result(node, queries.present_inputs(node))
                for axis, size in enumerate(made if len(made) == len(result.shape) else ()):
                    self._traced.setdefault(_name(result, axis), _size(size, result, axis))
                self.of(result)
                self._elements[result] = self._compute(node, queries.present_inputs(node))

    def of(self, value: ir.Value) -> list[Size]:
        return [
            _size(dim, value, axis) if isinstance(dim, int) else self._trace(_name(value, axis))
            for axis, dim in enumerate(value.shape or ())
        ]

    def covers(self, large: ir.Value, small: ir.Value) -> bool:
        """Whether `small` broadcasts into `large` without enlarging it."""
        if large.shape is None or small.shape is None or len(small.shape) > len(large.shape):
            return False
        pairs = zip(self.of(large)[::-1], self.of(small)[::-1], strict=False)
        return all(_broadcast([ours], [theirs]) == [ours] for ours, theirs in pairs)

    def _trace(self, name: object) -> Size:
        return self._traced.setdefault(name, frozenset([name]))

    def _values(self, value: ir.Value) -> Sequence[Element]:
        is_small = value.const_value is not None and value.const_value.size <= 8
        if is_small and value.dtype == ir.DataType.INT64:
            return value.const_value.numpy().reshape(-1).tolist()  # type: ignore
        return self._elements.get(value, ())

    def _result(self, node: ir.Node, inputs: list[ir.Value]) -> Sequence[Element]:
        """The node's result's shape, where inference may have lost it."""
        if any(value.shape is None for value in inputs):
            return ()
        shapes, last = (
            [self.of(value) for value in inputs],
            self._values(inputs[-1]) if inputs else (),
        )
        match node.op_type:
            case "MatMul" if min(map(len, shapes)) > 2:
                return [*_broadcast(*(shape[:-2] for shape in shapes)), None, None]
            case "Range" if [*self._values(inputs[0]), *last] == [0, 1]:
                return self._values(inputs[1])
            case "Expand" if last and None not in last:
                return _broadcast(shapes[0], [_size(size, inputs[1], 0) for size in last])
            case "Reshape" | "ConstantOfShape":
                return [size if size not in (0, -1) else None for size in last]
        return _broadcast(*shapes) if node.op_type in _BROADCASTING else ()

    def _compute(self, node: ir.Node, inputs: list[ir.Value]) -> Sequence[Element]:
        parts, get = [self._values(value) for value in inputs], node.attributes.get_int
        if node.op_type == "Shape":
            return self.of(inputs[0])[get("start", 0) : get("end")]
        if node.op_type == "Where":
            return self._expand_target(node)
        if not all(parts) or not parts or len(node.outputs[0].shape or ()) > 1:
            return ()
        numbers = [n for part in parts[1:] for n in part if isinstance(n, int)]
        match node.op_type:
            case "Reshape" | "Squeeze" | "Unsqueeze" | "Identity":
                return parts[0]
            case "Cast" if get("to") == ir.DataType.INT64:
                return parts[0]
            case "Concat":
                return [element for part in parts for element in part]
            case "Gather" if len(numbers) == len(parts[1]) and len(inputs[0].shape or ()) == 1:
                return [parts[0][index] for index in numbers]
            case "Slice" if len(numbers) == len(parts) - 1 and numbers[3:] in ([], [1]):
                return parts[0][numbers[0] : numbers[1]]
        return ()

    def _expand_target(self, where: ir.Node) -> Sequence[Element]:
        """PyTorch's `expand` writes 1 in place of each -1."""
        test, ones, sizes = queries.present_inputs(where)
        equal, of = queries.made_by(test, "Equal"), self._bounds.of
        left, right = queries.present_inputs(equal) if equal else (None, test)
        if left is not sizes or (of(right), of(ones)) != ((-1, -1), (1, 1)):
            return ()
        fits = sizes.shape == where.outputs[0].shape
        return [1 if size == -1 else size for size in self._values(sizes)] if fits else ()


def _name(value: ir.Value, axis: int) -> object:
    dim = (value.shape or ())[axis]
    return dim if isinstance(dim, int) else dim.value or (value, axis)


def _size(element: Element, value: ir.Value, axis: int) -> Size:
    if isinstance(element, int):
        return frozenset({element} - {1})
    return frozenset([_name(value, axis)]) if element is None else element


def _broadcast(*shapes: Sequence[Size]) -> list[Size]:
    """A size that is a number above 1 settles the matter: the others must fit it."""
    axes = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=Size())
    unions = [Size().union(*sizes) for sizes in axes][::-1]
    return [frozenset(n for n in union if isinstance(n, int)) or union for union in unions]

"""Where a tensor has its batch and its tokens, followed from the inputs through each node.

An axis is a product of factors: numbers, and the three names below. A node has a result here only
if it treats each token apart, or is a step of attention.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from planforge.graph import queries
from planforge.shapes.signature import Shape

BATCH, TOKENS, KEYS = "batch", "tokens", "keys"  # attention's scores have the sequence twice
Axis = tuple[str | int, ...]
Axes = tuple[Axis, ...]

ELEMENTWISE = frozenset(
    "Abs Add And Cast Ceil Celu Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual "
    "HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Min Mish Mod "
    "Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt "
    "Sub Sum Tanh Where Xor".split()
)
_REDUCTIONS = frozenset(
    "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare".split()
)


@dataclass(frozen=True)
class Observation:
    """The shape of every tensor in one run."""

    batch: int
    length: int
    shapes: dict[str, Shape]

    def size(self, axis: Axis) -> int:
        named = {BATCH: self.batch, TOKENS: self.length, KEYS: self.length}
        return math.prod(named[f] if isinstance(f, str) else f for f in axis)


def is_fixed(axis: Axis) -> bool:
    return all(isinstance(factor, int) for factor in axis)


def fixed(size: int) -> Axis:
    return () if size == 1 else (size,)


def has(axes: Axes, name: str) -> bool:
    return any(name in axis for axis in axes)


class TokenAxes:
    def __init__(
        self, model: ir.Model, inputs: Sequence[str], observations: Sequence[Observation]
    ) -> None:
        """`inputs` start with [batch, sequence]."""
        self._observations, self._first = observations, observations[0]
        self.of: dict[ir.Value, Axes] = {
            value: ((BATCH,), (TOKENS,), *map(fixed, self.shape(value)[2:]))
            for value in model.graph.inputs
            if value.name in inputs
        }
        for node in model.graph:
            known = {i: self.of[v] for i, v in enumerate(node.inputs) if v and v in self.of}
            results = [value for value in node.outputs if value.name]
            if known and all(v.name in self._first.shapes for v in results):
                found = {value: self._result(node, known, self.shape(value)) for value in results}
                if all(axes and self._fits(value, axes) for value, axes in found.items()):
                    self.of |= found

    def shape(self, value: ir.Value | None) -> Shape:
        assert value is not None
        if value.const_value is not None:
            return tuple(value.const_value.shape.numpy())
        return self._first.shapes[queries.name_of(value)]

    def was_seen(self, value: ir.Value) -> bool:
        """Only tensors were: no sequences, and no outputs that are left out."""
        return value.name in self._first.shapes

    def may_have_tokens(self, value: ir.Value) -> bool:
        """Whether an axis was as long as the sequence in every run."""
        name = queries.name_of(value)
        return all(seen.length in seen.shapes[name] for seen in self._observations)

    def attends(self, node: ir.Node) -> bool:
        """Whether this is the product of attention's weights and values."""
        is_product = queries.op(node) == "MatMul" and node.outputs[0] in self.of
        return is_product and self.of[queries.present_inputs(node)[0]][-1] == (KEYS,)

    def normalizes_keys(self, node: ir.Node) -> bool:
        """Whether this is attention's softmax."""
        axes = self.of.get(node.outputs[0]) if queries.op(node) == "Softmax" else None
        return axes is not None and axes[node.attributes.get_int("axis", -1)] == (KEYS,)

    def _fits(self, value: ir.Value, axes: Axes) -> bool:
        names = sorted(factor for axis in axes for factor in axis if isinstance(factor, str))
        return names in ([BATCH, TOKENS], [BATCH, KEYS, TOKENS]) and all(
            tuple(map(seen.size, axes)) == seen.shapes[queries.name_of(value)]
            for seen in self._observations
        )

    def _result(self, node: ir.Node, known: Mapping[int, Axes], shape: Shape) -> Axes:
        """Empty if the node mixes tokens, or might."""
        kind, get = queries.op(node), node.attributes.get_int
        if kind in ELEMENTWISE:
            return _broadcast(list(known.values()), shape)
        if kind == "Concat" and len(known) == len(node.inputs):
            return _resized(_broadcast(list(known.values()), shape), shape)
        if kind == "MatMul" and len(known) == 2:
            return _product(known[0], known[1], shape)
        if kind == "Gather" and list(known) == [1] and not get("axis"):  # an embedding
            return _resized(known[1], shape)
        if list(known) != [0]:
            return ()
        axes, rank = known[0], len(known[0])
        axis = (get("axis", 0 if kind == "Gather" else -1) or 0) % rank
        match kind:
            case "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze":
                return self._regrouped(axes, shape)
            case "Transpose":
                order = node.attributes.get_ints("perm", range(rank)[::-1])
                return tuple(axes[index] for index in order)
            case "Expand":
                return _broadcast([axes], shape)
            case "Split":
                return _resized(axes, shape)
            case "Slice" if _goes_forward(node):
                return _resized(axes, shape)
            case "MatMul" | "Gemm" if is_fixed(axes[-1]) and self._has_weights(node):
                return _resized(axes, shape) if len(shape) == rank else axes[:-1]
            case "QuantizeLinear" | "DequantizeLinear" if not self.shape(node.inputs[1]):
                return axes
            case "LayerNormalization" | "RMSNormalization" if all(map(is_fixed, axes[axis:])):
                return axes if self._has_weights(node, rank - axis) else ()
            case "Softmax" if axes[axis] == (KEYS,):
                return axes
            case "Softmax" | "LogSoftmax" | "LpNormalization" if is_fixed(axes[axis]):
                return axes
            case "Gather" if is_fixed(axes[axis]) and queries.constant(node.inputs[1]) is not None:
                return (*axes[:axis], *map(fixed, self.shape(node.inputs[1])), *axes[axis + 1 :])
        if kind in _REDUCTIONS and (reduced := [a % rank for a in queries.reduced_axes(node)]):
            return self._regrouped(tuple(a for i, a in enumerate(axes) if i not in reduced), shape)
        return ()

    def _has_weights(self, node: ir.Node, rank: int = 2) -> bool:
        """Its other inputs are the same for every token."""
        shapes = [self.shape(value) for value in queries.present_inputs(node)[1:]]
        is_turned = node.attributes.get_int("transA")
        return not is_turned and len(shapes[0]) <= rank and all(len(s) < 2 for s in shapes[1:])

    def _regrouped(self, axes: Axes, shape: Shape) -> Axes:
        pending: list[str | int] = []
        for factor in (factor for axis in axes for factor in axis):
            if isinstance(factor, int) and pending and isinstance(pending[-1], int):
                pending[-1] *= factor
            else:
                pending.append(factor)
        result = []
        for size in shape:
            axis: list[str | int] = []
            while size > 1 and pending:
                factor = pending.pop(0)
                if isinstance(factor, int) and factor > size and not factor % size:
                    pending.insert(0, factor // size)
                    factor = size
                size, left = divmod(size, self._first.size((factor,)))
                if left:
                    return ()
                axis.append(factor)
            result.append(tuple(axis))
        return tuple(result)


def _resized(axes: Axes, shape: Shape) -> Axes:
    """The fixed axes take these sizes, and more may follow."""
    longer = (*axes, *[()] * len(shape))
    pairs = zip(longer, shape, strict=False)
    return tuple(fixed(size) if is_fixed(axis) else axis for axis, size in pairs)


def _broadcast(operands: Sequence[Axes], shape: Shape) -> Axes:
    result = []
    for depth, size in zip(range(-len(shape), 0), shape, strict=True):
        named = {a[depth] for a in operands if len(a) >= -depth and not is_fixed(a[depth])}
        if len(named) > 1:
            return ()
        result.append(named.pop() if named else fixed(size))
    return tuple(result)


def _product(left: Axes, right: Axes, shape: Shape) -> Axes:
    leading = _broadcast([left[:-2], right[:-2]], shape[:-2])
    if left[-2] == right[-1] == (TOKENS,) and is_fixed(left[-1]) and is_fixed(right[-2]):
        return (*leading, (TOKENS,), (KEYS,))
    if left[-2:] == ((TOKENS,), (KEYS,)) and right[-2] == (TOKENS,):
        return (*leading, (TOKENS,), right[-1])
    return ()


def _goes_forward(cut: ir.Node) -> bool:
    steps = queries.input_at(cut, 4)
    return steps is None or ((known := queries.constant(steps)) is not None and known.min() > 0)

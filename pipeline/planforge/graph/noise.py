"""Random ops, replaced by noise that every runtime and precision computes alike, and put back.

Each op becomes a generator of normal or uniform FP32 numbers, and plain ops that make its result
of them. The generator's stand-in looks each element up in a shuffled table, by its position. Rows
of a dynamic batch get the same noise, and padding moves none, so a sample's outputs do not depend
on the batch that it is in.
"""

from collections.abc import Iterable, Iterator
from statistics import NormalDist
from typing import Any

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.graph.metadata import RandomNode
from planforge.io.frames import Array

OPSET = 11  # the first with Range
_FLOAT, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32
_GENERATORS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
# The table's size is a prime. Its product with the stride leaves INT32 room for any position.
_TABLE, _STRIDE = 16381, 6257


def is_random(node: ir.Node) -> bool:
    if queries.op(node) == "Dropout":
        ratio, training = queries.input_at(node, 1), queries.input_at(node, 2)
        return training is not None and 0 not in (queries.scalar(ratio), queries.scalar(training))
    return queries.op(node) in (*_GENERATORS, "Bernoulli", "Multinomial")


def equalize(model: ir.Model) -> tuple[RandomNode, ...]:
    editor = Editor(model)
    found = enumerate(list(_random_nodes(model.graph, None)))
    replaced = tuple(_Replacement(editor, node, step, seed).write() for seed, (node, step) in found)
    editor.finish()
    return replaced


def restore(model: ir.Model, replaced: Iterable[RandomNode]) -> None:
    """Puts a real generator in the place of each stand-in."""
    editor, by_table = Editor(model), {one.table: one for one in replaced}
    for node in list(filter(queries.is_noise_lookup, model.graph.all_nodes())):
        table, positions = queries.present_inputs(node)
        spread, real = queries.made_by(positions, "Expand"), by_table[queries.name_of(table)]
        if positions.shape is not None and positions.shape.is_static():
            shape = editor.constant(f"{real.name}/shape", np.array(positions.shape, np.int64))
        elif spread is not None and queries.makes_noise(spread):
            shape = queries.present_inputs(spread)[1]
        else:
            shape = editor.before(node, "Shape", positions)
        like = editor.before(node, "ConstantOfShape", shape, dtype=_FLOAT)
        generator = editor.node(real.name, real.generator, [like], _FLOAT)
        generator.attributes.update({k: ir.AttrFloat32(k, v) for k, v in real.parameters.items()})
        node.prepend(generator)
        editor.supersede(node.outputs[0], generator.outputs[0])
    editor.finish()


def noisy_outputs(model: ir.Model) -> set[str]:
    """The outputs that a random op can reach."""
    noisy: set[ir.Value] = set()
    for node in model.graph:
        inner = (n for body in queries.bodies(node) for n in body.all_nodes())
        if any(is_random(n) or not noisy.isdisjoint(n.inputs) for n in (node, *inner)):
            noisy.update(node.outputs)
    return {queries.name_of(value) for value in model.graph.outputs if value in noisy}


def _random_nodes(
    graph: ir.Graph, step: ir.Value | None
) -> Iterator[tuple[ir.Node, ir.Value | None]]:
    """Each with the counter of the loop that it is in."""
    for node in graph:
        if is_random(node):
            yield node, step
        for body in queries.bodies(node):
            yield from _random_nodes(body, body.inputs[0] if queries.op(node) == "Loop" else step)


class _Replacement:
    def __init__(self, editor: Editor, node: ir.Node, step: ir.Value | None, seed: int) -> None:
        self._editor, self._node, self._step, self._seed = editor, node, step, seed
        self._prefix = f"{node.name}{queries.NOISE}"
        named = ("mean", "scale", "low", "high", "seed")
        self._record = RandomNode(
            queries.name_of(node),
            node.op_type,
            "RandomNormalLike" if "Normal" in node.op_type else "RandomUniformLike",
            {name: float(a.value) for name, a in node.attributes.items() if name in named},
            f"{self._prefix}table",
        )

    def write(self) -> RandomNode:
        node = self._node
        source = queries.input_at(node, 0)
        usual = (source and source.dtype) or _FLOAT
        if source is None:
            sizes = node.attributes.get_ints("shape", ())
            results = [self._noise(self._constant(sizes), ir.Shape(sizes))]
        elif node.op_type == "Multinomial":
            results, usual = [self._classes(source)], _INT32
        else:
            results = [self._noise(self._op("Shape", source), source.shape)]
            if node.op_type == "Bernoulli":
                results = [self._op("Less", results[0], self._cast(source))]
            elif node.op_type == "Dropout":
                results = self._dropout(source, results[0])
        results[0] = self._cast(results[0], node.attributes.get_int("dtype", usual))
        for old, new in zip(node.outputs, results, strict=False):
            if old.name:
                self._editor.supersede(old, new)
        return self._record

    def _dropout(self, source: ir.Value, uniform: ir.Value) -> list[ir.Value]:
        _, given, training = self._node.inputs
        assert training is not None
        ratio = self._constant(0.5, np.float32) if given is None else self._cast(given)
        ratio = self._op("Mul", ratio, self._cast(training))
        kept = self._op("Not", self._op("Less", uniform, ratio))
        share = self._op("Sub", self._constant(1, np.float32), ratio)
        return [self._op("Mul", self._cast(source), self._op("Div", self._cast(kept), share)), kept]

    def _classes(self, logits: ir.Value) -> ir.Value:
        """The largest of logits plus Gumbel noise is drawn as their softmax says."""
        draws = self._node.attributes.get_int("sample_size", 1)
        rows = self._op("Reshape", self._cast(logits), self._constant([0, 1, -1]))
        shape = self._op("Mul", self._op("Shape", rows), self._constant([1, draws, 1]))
        batch = logits.shape[0] if logits.shape else None
        noise = self._noise(shape, ir.Shape([batch, draws, None]))
        for op_type in ("Log", "Neg", "Log"):
            noise = self._op(op_type, noise)
        return self._op("ArgMax", self._op("Sub", rows, noise), axis=2, keepdims=0)

    def _noise(self, shape: ir.Value, known: ir.Shape | None) -> ir.Value:
        size, stride = (self._constant(number, np.int32) for number in (_TABLE, _STRIDE))
        position = self._constant(0, np.int32)
        for index in self._indices(shape, known):
            position = self._op("Add", self._op("Mul", position, stride), index)
            position = self._op("Mod", position, size)
        table = self._editor.constant(self._record.table, self._table())
        return self._op("Gather", table, self._op("Expand", position, shape))

    def _indices(self, shape: ir.Value, known: ir.Shape | None) -> Iterator[ir.Value]:
        """Positions along each axis, shaped to broadcast. At an unknown rank, those in a row."""
        if self._step is not None:
            yield self._cast(self._op("Reshape", self._step, self._constant([])), _INT32)
        if known is None:
            row = self._op("Slice", shape, self._constant([1]), self._constant([2**31 - 1]))
            yield self._count(self._op("ReduceProd", row, keepdims=0), row)
        for axis, dim in enumerate(known or ()):
            if axis or isinstance(dim, int):
                layout = self._constant([-1] + [1] * (len(known or ()) - axis - 1))
                yield self._count(self._op("Gather", shape, self._constant(axis)), layout)

    def _count(self, end: ir.Value, layout: ir.Value) -> ir.Value:
        numbers = self._op("Range", self._constant(0), end, self._constant(1))
        return self._op("Reshape", self._cast(numbers, _INT32), layout)

    def _table(self) -> Array:
        get = self._record.parameters.get
        levels = (np.random.default_rng(self._seed).permutation(_TABLE) + 0.5) / _TABLE
        if "Normal" in self._record.generator:
            normal = np.array([NormalDist().inv_cdf(level) for level in levels])
            return np.asarray(get("mean", 0) + get("scale", 1) * normal, np.float32)
        return np.asarray(get("low", 0) + (get("high", 1) - get("low", 0)) * levels, np.float32)

    def _op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = self._editor.node(self._prefix + op_type, op_type, inputs, **attributes)
        self._node.prepend(node)
        return node.outputs[0]

    def _cast(self, value: ir.Value, dtype: int = _FLOAT) -> ir.Value:
        return self._op("Cast", value, to=int(dtype))

    def _constant(self, numbers: object, dtype: type = np.int64) -> ir.Value:
        return self._editor.constant(f"{self._node.name}/constant", np.array(numbers, dtype))

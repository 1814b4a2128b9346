"""Narrowing the range of a feed-forward layer's activation, with no new node.

Smoothing would put a multiplication after the activation, and TensorRT then runs the activation as
a kernel of its own. Here a channel with large values gets copies, each with a bias lowered by one
more range. The quantizer clips each copy to that range, and the next layer adds them up again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.io.frames import Array
from planforge.precision.calibration import histogram
from planforge.precision.calibration.statistics import Statistics
from planforge.precision.quantization import rounding
from planforge.precision.quantization.sites import Site

_ELEMENTWISE = frozenset("Add Div Erf Gelu Mul Pow Relu Sigmoid Tanh".split())
_TILE, _CHANNELS_PER_TILE = 64, 1536  # a tile of copies for this many channels
_GRID = np.linspace(-64, 64, 513, dtype=np.float32)
_STRAIGHT = 0.01  # the most that the activation may differ from a ReLU, a range away from zero


@dataclass(frozen=True)
class FeedForward:
    up: Site
    bias: ir.Node  # the Add
    activation: list[ir.Node]
    down: Site
    least_range: float


def find(model: ir.Model, sites: Sequence[Site]) -> list[FeedForward]:
    """Pairs of `sites` with only a bias and an activation that resembles a ReLU between them."""
    products = {site.node: site for site in sites if site.node.op_type == "MatMul"}
    found = []
    for up in products.values():
        bias = queries.sole_consumer(up.node.outputs[0])
        if bias is None or queries.op(bias) != "Add" or _bias(bias).shape != up.weights.shape[1:]:
            continue
        nodes = _elementwise_after(bias)
        values = {node.outputs[0] for node in (up.node, bias, *nodes)}
        readers = {reader for value in values for reader in value.consumers()} - {bias, *nodes}
        down = products.get(readers.pop()) if len(readers) == 1 and nodes else None
        if (
            down
            and down.activation in values
            and not any(value.is_graph_output() for value in values)
        ):
            least = _least_range(bias.outputs[0], nodes, down.activation, queries.opset(model))
            found += [FeedForward(up, bias, nodes, down, least)] if least else []
    return found


def _bias(add: ir.Node) -> Array:
    stored = (queries.constant(value) for value in add.inputs)
    return next((array for array in stored if array is not None), np.zeros(()))


def _elementwise_after(start: ir.Node) -> list[ir.Node]:
    """The nodes that compute from `start`'s result and single numbers alone, in order."""
    nodes, known = [start], {start.outputs[0]}
    for node in nodes:
        for reader in node.outputs[0].consumers():
            inputs = zip(queries.present_inputs(reader), queries.numbers(reader), strict=True)
            ready = all(value in known or number is not None for value, number in inputs)
            if ready and queries.op(reader) in _ELEMENTWISE and reader.outputs[0] not in known:
                nodes.append(reader)
                known.add(reader.outputs[0])
    return nodes[1:]


def _least_range(source: ir.Value, nodes: list[ir.Node], result: ir.Value, opset: int) -> float:
    """How far from zero the activation becomes a ReLU, or 0 if it never does."""
    feed = {v.name: queries.constant(v) for node in nodes for v in queries.present_inputs(node)}
    feed = {name: array for name, array in feed.items() if array is not None}
    graph = onnx.GraphProto(node=list(map(ir.to_proto, nodes)), output=[{"name": result.name}])
    with np.errstate(all="ignore"):
        [curve] = ReferenceEvaluator(graph, opsets={"": opset}).run(
            None, {**feed, source.name: _GRID}
        )
    bent = ~(np.abs(np.reshape(curve, -1) - np.maximum(_GRID, 0)) <= _STRAIGHT)
    reach = float(np.abs(_GRID[bent]).max(initial=0) + _GRID[1] - _GRID[0])
    return reach if reach < _GRID[-1] / 4 else 0


def split(editor: Editor, layers: Sequence[FeedForward], statistics: Statistics) -> Statistics:
    """The result describes the new graph, which is right only once it is quantized by it."""
    extremes, histograms = dict(statistics.extremes), dict(statistics.histograms)
    moments = dict(statistics.moments)
    for layer in layers:
        name = queries.name_of(layer.down.activation)
        moments.pop(rounding.moments_key(layer.down) or "", None)
        channels, turns, limit = _copies(extremes[name][1], layer.least_range)
        _widen(editor, layer, channels, turns * limit)
        extremes[name] = np.array([[0], [limit]], np.float32)
        histograms[name] = np.zeros(histogram.BINS, np.int64)  # so that no method clips it more
    return replace(statistics, extremes=extremes, histograms=histograms, moments=moments)


def _copies(peaks: Array, least_range: float) -> tuple[Array, Array, float]:
    """For each new channel, the old one and how many copies of that came before; and the range.

    Their number does not depend on the data, as a refit needs the same shapes.
    """
    counts, channels, turns = np.ones(len(peaks)), list(range(len(peaks))), [0.0] * len(peaks)
    for _ in range(-(-len(peaks) // _CHANNELS_PER_TILE) * _TILE):
        widest = int(np.argmax(peaks / counts))
        channels.append(widest)
        turns.append(counts[widest])
        counts[widest] += 1
    return np.array(channels), np.array(turns), max(float((peaks / counts).max()), least_range)


def _widen(editor: Editor, layer: FeedForward, channels: Array, offsets: Array) -> None:
    bias_slot = int(layer.bias.inputs[0] is layer.up.node.outputs[0])
    for node, slot, array in (
        (layer.up.node, 1, layer.up.weights[:, channels]),
        (layer.bias, bias_slot, _bias(layer.bias)[channels] - offsets),
        (layer.down.node, 1, layer.down.weights[channels]),
    ):
        name = f"{queries.present_inputs(node)[slot].name}/split"
        node.replace_input_with(slot, editor.constant(name, np.ascontiguousarray(array, "f")))
    for node in (layer.up.node, layer.bias, *layer.activation):
        if (shape := node.outputs[0].shape) is not None:
            node.outputs[0].shape = ir.Shape([*shape[:-1], len(channels)])

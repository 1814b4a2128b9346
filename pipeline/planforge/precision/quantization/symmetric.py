"""INT8 and FP8 in the Q/DQ form that TensorRT fuses.

Scales are symmetric: one for each activation, and one for each output channel of a weight. Only
inputs are quantized, and biases stay float.
"""

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.io.frames import Array
from planforge.precision.quantization import attention_places, rounding, scales
from planforge.precision.quantization.blocks import Block
from planforge.precision.quantization.request import Request
from planforge.precision.quantization.sites import POOLS, Site, after_activation

_RESHAPES = ("Flatten", "Reshape", "Squeeze")


class SymmetricQuantizer:
    def __init__(self, request: Request, dtype: ir.DataType, largest: int, method: str) -> None:
        self._request, self._editor, self._statistics = request, request.editor, request.statistics
        self._dtype, self._largest, self._method = dtype, largest, method
        self._pairs: dict[ir.Value, ir.Value] = {}

    def quantize(self) -> None:
        sites = self._request.sites
        for site in sites:
            if site.is_conv:  # TensorRT 8.6 does not infer it from dequantized weights
                kernel = site.weights.shape[2:]
                site.node.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", kernel)
            self._quantize_input(site.node, 0)
            scale = self._scale(scales.channel_peaks(site.weights, site.axis))
            weight = self._pair(self._on_grid(site, scale), scale, axis=site.axis)
            self._editor.feed_rounded(site.node, 1, weight)
        for block in self._request.blocks:
            self._quantize_block(block)
        if self._request.knobs.get("placement") != "inputs":
            self._extend_to_neighbours({site.node.outputs[0] for site in sites if site.is_conv})

    def _quantize_block(self, block: Block) -> None:
        scale_first = self._dtype != ir.DataType.INT8
        places = attention_places.prepare(self._editor, block.attention, scale_first)
        for node, slot in block.residuals() if self._request.knobs.get("residuals") == "on" else ():
            places.append((node, slot, queries.name_of(queries.present_inputs(node)[slot]), 1))
        for node, slot, observed, factor in places:
            if observed in self._statistics.histograms:
                scale = self._scale(self._limit(observed) * factor)
                rounded = self._pair(queries.present_inputs(node)[slot], scale)
                self._editor.feed_rounded(node, slot, rounded)

    def _limit(self, observed: str) -> Array:
        low, high = self._statistics.range(observed, self._method, unsigned=False)
        return np.array(max(high, -low))

    def _scale(self, peaks: Array) -> Array:
        return scales.scale(peaks, self._largest, self._request.for_fp16)

    def _on_grid(self, site: Site, scale: Array) -> ir.Value:
        """TensorRT rounds float weights itself, to the nearest step. So they are put on ours."""
        moments = self._statistics.moments.get(rounding.moments_key(site) or "")
        if moments is None or self._dtype != ir.DataType.INT8:
            return site.weight
        steps = rounding.steps(site, scale, self._largest, moments)
        rounded = steps * scales.along(scale, site.axis, steps.ndim)
        return self._editor.constant(f"{site.weight.name}/rounded", np.ascontiguousarray(rounded))

    def _extend_to_neighbours(self, conv_results: set[ir.Value]) -> None:
        """A convolution stays in integers only if what is added to it, and what follows, do too."""
        results = set(map(after_activation, conv_results))
        for node in list(self._editor.model.graph.all_nodes()):
            inputs = queries.present_inputs(node)
            if queries.op(node) == "Add":
                branches = [
                    i
                    for i, v in enumerate(inputs)
                    if v in conv_results and queries.sole_consumer(v)
                ]
                if branches and all(value.const_value is None for value in inputs):
                    # Of two convolutions, the shortcut's is the one on the shorter branch.
                    _, main = max((_depth(inputs[i], inputs[1 - i]), i) for i in branches)
                    self._quantize_input(node, 1 - main)
                    results.add(after_activation(node.outputs[0]))
            elif queries.op(node) in POOLS - {"MaxPool"} and inputs[0] in results:
                # TensorRT moves the next quantizer up through a MaxPool by itself.
                self._quantize_input(node, 0)
                if self._request.knobs.get("placement") == "pooled":
                    self._quantize_result(node)

    def _quantize_result(self, pool: ir.Node) -> None:
        """Without a quantizer after it, all of a pool's input is first written out as floats."""
        value, observed = pool.outputs[0], queries.name_of(pool.outputs[0])
        reader = queries.sole_consumer(value)
        if self._request.for_fp16 and reader and queries.op(reader) in _RESHAPES:
            value = reader.outputs[0]  # a pair becomes FP16 only for a reader that computes
        for reader, index in list(value.uses()) if observed in self._statistics.histograms else ():
            if index == 0 and queries.op(reader) not in ("QuantizeLinear", "Shape"):
                rounded = self._pair(value, self._scale(self._limit(observed)))
                self._editor.feed_rounded(reader, 0, rounded)

    def _quantize_input(self, node: ir.Node, index: int) -> None:
        value = queries.present_inputs(node)[index]
        if value.name in self._statistics.histograms:
            if value not in self._pairs:
                self._pairs[value] = self._pair(value, self._scale(self._limit(value.name)))
            self._editor.feed_rounded(node, index, self._pairs[value])

    def _pair(self, value: ir.Value, scale: Array, **axis: int) -> ir.Value:
        editor = self._editor
        step = editor.constant(f"{value.name}/scale", scale)
        zero = editor.constant(f"{value.name}/zero", np.zeros(scale.shape, self._dtype.numpy()))
        return editor.quantize_dequantize(value, step, zero, **axis)


def _depth(value: ir.Value, other: ir.Value) -> int:
    """The number of nodes on `value`'s branch since it parted from `other`'s."""

    def trail(end: ir.Value) -> list[ir.Value]:
        values = [end]
        while len(values) < 64 and (producer := values[-1].producer()) and producer.inputs:
            values.append(queries.present_inputs(producer)[0])
        return values

    shared = set(trail(other))
    return next((index for index, step in enumerate(trail(value)) if step in shared), 64)

"""INT8 in the forms that ONNX Runtime's CPU kernels fuse.

Activations are unsigned with a zero point. Weights use seven bits: without VNNI, x86 adds pairs
of products in 16 bits, and a release must not saturate when it moves to such a CPU.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.io.frames import Array
from planforge.precision.calibration.statistics import Statistics
from planforge.precision.quantization import rounding, scales, token_scales
from planforge.precision.quantization.sites import POOLS, Site, after_activation

_LARGEST_WEIGHT = 64
_LARGEST_BIAS = 2**30
_FLOAT = ir.DataType.FLOAT


def suits(site: Site) -> bool:
    """An integer convolution also rounds its result, which a model's own output must not be."""
    node, bias = site.node, queries.input_at(site.node, 2)
    if bias is not None and (
        bias.const_value is None or bias.const_value.size != site.weights.shape[site.axis]
    ):
        return False
    if site.is_conv:
        return node.op_type == "Conv" and not after_activation(node.outputs[0]).is_graph_output()
    return node.attributes.get_float("beta", 1) == 1


class UnsignedQuantizer:
    def __init__(self, editor: Editor, statistics: Statistics, method: str) -> None:
        self._editor, self._statistics, self._method = editor, statistics, method
        self._rounded: dict[ir.Value, ir.Value] = {}  # a tensor -> itself after Q and DQ
        self._grids: dict[ir.Value, tuple[Array, Array]] = {}  # the latter's scale and zero point
        self._normalized: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}

    def quantize(self, sites: Sequence[Site], dynamic: bool) -> None:
        by_node = {site.node: site for site in sites}
        for node in list(self._editor.model.graph.all_nodes()):
            site, inputs = by_node.get(node), queries.present_inputs(node)
            if site and dynamic and not site.is_conv:
                self._quantize_dynamically(site)
            elif site:
                self._quantize_statically(site)
            elif queries.op(node) == "MaxPool" and inputs[0] in self._grids:
                self._round_for_all(node.outputs[0], self._grids[inputs[0]])
            elif queries.op(node) in POOLS | {"Add"} and all(v in self._grids for v in inputs):
                self._round_for_all(after_activation(node.outputs[0]))

    def _round(self, value: ir.Value, grid: tuple[Array, Array] | None = None) -> ir.Value:
        if value in self._grids:
            return value
        if value not in self._rounded:
            if grid is None:
                low, high = self._statistics.range(
                    queries.name_of(value), self._method, unsigned=True
                )
                scale = scales.scale(high - low, 255, for_fp16=False)
                grid = scale, np.array(np.rint(-low / scale), np.uint8)
            operands = (
                self._editor.constant(f"{value.name}/{n}", a)
                for n, a in zip(("scale", "zero"), grid, strict=True)
            )
            self._rounded[value] = self._editor.quantize_dequantize(value, *operands)
            self._grids[self._rounded[value]] = grid
        return self._rounded[value]

    def _round_for_all(self, value: ir.Value, grid: tuple[Array, Array] | None = None) -> None:
        """A kernel is fused only if nothing reads its result unrounded."""
        if value.name in self._statistics.histograms and not value.is_graph_output():
            uses = list(value.uses())
            rounded = self._round(value, grid)
            for reader, index in uses:
                reader.replace_input_with(index, rounded)

    def _weights(self, site: Site, least_scale: Array | float = 0.0) -> tuple[Array, Array]:
        peaks = scales.channel_peaks(site.weights, site.axis)
        scale = np.maximum(scales.scale(peaks, _LARGEST_WEIGHT, for_fp16=False), least_scale)
        moments = self._statistics.moments.get(rounding.moments_key(site) or "")
        steps = rounding.steps(site, scale, _LARGEST_WEIGHT, moments)
        return np.ascontiguousarray(steps, np.int8), scale.astype(np.float32)

    def _stored(self, node: ir.Node, index: int, steps: Array, scale: Array, axis: int) -> None:
        editor, name = self._editor, queries.present_inputs(node)[index].name
        parts = {"steps": steps, "scale": scale, "zero": np.zeros(scale.shape, steps.dtype)}
        operands = (editor.constant(f"{name}/{part}", array, node) for part, array in parts.items())
        node.replace_input_with(
            index, editor.before(node, "DequantizeLinear", *operands, dtype=_FLOAT, axis=axis)
        )

    def _quantize_statically(self, site: Site) -> None:
        node = site.node
        activation = self._round(queries.present_inputs(node)[0])
        self._editor.feed_rounded(node, 0, activation)
        step, bias = self._grids[activation][0], queries.constant(queries.input_at(node, 2))
        # A nearly dead channel's own scale would make its bias overflow 32 bits.
        least = 0.0 if bias is None else np.abs(bias.reshape(-1)) / (step * _LARGEST_BIAS)
        steps, scale = self._weights(site, least)
        self._stored(node, 1, steps, scale, site.axis)
        if bias is not None:
            self._stored(
                node,
                2,
                np.rint(bias.reshape(-1) / (step * scale)).astype(np.int32),
                step * scale,
                0,
            )
        if site.is_conv:
            self._round_for_all(after_activation(node.outputs[0]))

    def _quantize_dynamically(self, site: Site) -> None:
        editor, node = self._editor, site.node
        source = queries.present_inputs(node)[0]
        if source not in self._normalized:
            self._normalized[source] = token_scales.normalize(editor, source)
        tokens, peaks = self._normalized[source]
        editor.feed_rounded(node, 0, self._round(tokens, token_scales.GRID))
        self._stored(node, 1, *self._weights(site), site.axis)
        token_scales.restore(editor, node, peaks)

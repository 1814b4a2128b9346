"""Moving outliers from activations into weights before both are quantized, as in SmoothQuant.

Before a matrix product that takes a multiplication, unless a normalization can take it in. Between
convolutions it is free: the one that writes a channel scales it down, and its readers scale it up.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.io.frames import Array
from planforge.precision.calibration import histogram
from planforge.precision.calibration.statistics import Statistics
from planforge.precision.quantization import rounding, scales
from planforge.precision.quantization.sites import POOLS, Site

# Scaling a channel before these is the same as scaling it after.
_PASS_SCALE = POOLS | {"Relu", "LeakyRelu", "Add"}


class Smoother:
    def __init__(
        self, editor: Editor, statistics: Statistics, strength: float, whole_blocks: bool = False
    ) -> None:
        self._editor, self._strength, self._whole_blocks = editor, strength, whole_blocks
        self.statistics = replace(
            statistics,
            extremes=dict(statistics.extremes),
            histograms=dict(statistics.histograms),
            moments=dict(statistics.moments),
        )

    def smooth(self, sites: Sequence[Site], quantized: Collection[ir.Node]) -> None:
        """Afterwards `statistics` describe the new graph, whose sites must be found again."""
        readers: dict[ir.Value, list[Site]] = {}
        convs = {site.node: site for site in sites if site.node.op_type == "Conv"}
        done: set[ir.Value] = set()
        for site in (site for site in sites if site.node in quantized):
            if not site.is_conv:
                readers.setdefault(site.activation, []).append(site)
            for value in (site.activation, site.node.outputs[0]) if site.node in convs else ():
                if value not in done:
                    done |= self._equalize(value, convs)
        for activation, group in readers.items():
            if self.statistics.extremes[queries.name_of(activation)].shape[1] > 1:
                self._multiply(activation, group)

    def _shift(self, peaks: Array, weight_peaks: Array, floor: float) -> Array:
        def floored(values: Array) -> Array:
            return np.asarray(np.maximum(values, max(float(values.max()) * floor, 1e-12)))

        shift = floored(peaks) ** self._strength / floored(weight_peaks) ** (1 - self._strength)
        return np.asarray(shift / np.median(shift), np.float32)  # near 1, so that FP16 can hold all

    def _multiply(self, activation: ir.Value, readers: Sequence[Site]) -> None:
        editor, peaks = self._editor, self._peaks(activation)
        weight_peaks = np.max([scales.channel_peaks(s.weights, 1 - s.axis) for s in readers], 0)
        shift = self._shift(peaks, weight_peaks, 1e-3)
        if self._whole_blocks and (norm := _norm_for_only(activation, readers)):
            smoothed = activation
            self._scale(norm, 1, 1 / shift)
            self._scale(norm, 2, 1 / shift)
        else:
            operands = [activation, editor.constant(f"{activation.name}/smoothing", 1 / shift)]
            name = f"{activation.name}/smoothed"
            product = editor.node(name, "Mul", operands, activation.dtype, activation.shape)
            smoothed = editor.after_definition(activation, product)
        self._record(activation, smoothed, shift, readers)
        for site in readers:
            site.node.replace_input_with(0, smoothed)
            self._scale(site.node, 1, scales.along(shift, 1 - site.axis, 2))

    def _equalize(self, start: ir.Value, convs: dict[ir.Node, Site]) -> set[ir.Value]:
        """Scales all the tensors that share `start`'s channels, if only convolutions touch them."""
        tied, closed = _tied_tensors(start, convs)
        writers = [site for node, site in convs.items() if node.outputs[0] in tied]
        readers = [site for site in convs.values() if site.activation in tied]
        seen = [self._peaks(value) for value in tied if value.name in self.statistics.extremes]
        if (
            not (closed and readers)
            or len({*map(len, seen), *(len(w.weights) for w in writers)}) > 1
        ):
            return tied
        peaks = np.max([one / max(one.max(), 1e-12) for one in seen], 0)
        # A channel that calibration seldom saw active must keep room for the inputs that wake it.
        shift = self._shift(peaks, np.max([_input_peaks(site) for site in readers], 0), 0.05)
        for value in tied:
            if value.name in self.statistics.extremes:
                self._record(value, value, shift, [s for s in readers if s.activation is value])
        for site in writers:
            self._scale(site.node, 1, scales.along(1 / shift, 0, site.weights.ndim))
            self._scale(site.node, 2, 1 / shift)
        for site in readers:
            outputs, inputs, *kernel = site.weights.shape
            by_group = shift.reshape(-1, inputs, *[1] * len(kernel))
            self._scale(site.node, 1, np.repeat(by_group, outputs // len(by_group), 0))
        return tied

    def _peaks(self, value: ir.Value) -> Array:
        return np.asarray(np.abs(self.statistics.extremes[queries.name_of(value)]).max(0))

    def _scale(self, node: ir.Node, index: int, factor: Array) -> None:
        if (value := queries.input_at(node, index)) is not None:
            scaled = queries.constant(value) * factor
            node.replace_input_with(index, self._editor.constant(f"{value.name}/smoothed", scaled))

    def _record(self, old: ir.Value, new: ir.Value, shift: Array, readers: Sequence[Site]) -> None:
        found, name = self.statistics, queries.name_of(new)
        counts, peaks = found.channel_histograms.get(queries.name_of(old)), self._peaks(old)
        found.extremes[name] = found.extremes[queries.name_of(old)] / shift
        if counts is None:  # its distribution is unknown, so every method comes to its peak
            found.histograms[name] = np.zeros(histogram.BINS, np.int64)
        else:
            found.histograms[name] = histogram.merge_channels(counts, peaks, shift)
        for key, site in {rounding.moments_key(site): site for site in readers}.items():
            if key in found.moments:
                factors = np.repeat(shift, len(found.moments[key]) // len(shift))
                renamed = str(rounding.moments_key(replace(site, activation=new)))
                found.moments[renamed] = found.moments[key] / np.outer(factors, factors)


def _norm_for_only(activation: ir.Value, readers: Sequence[Site]) -> ir.Node | None:
    """The normalization that makes `activation`, if nothing but `readers` would see it change."""
    norm = queries.made_by(activation, "LayerNormalization")
    others = set(queries.consumers(activation)) - {site.node for site in readers}
    if norm is None or others or activation.is_graph_output():
        return None
    stored = all(value.const_value is not None for value in queries.present_inputs(norm)[1:])
    return norm if stored else None


def _tied_tensors(start: ir.Value, convs: Collection[ir.Node]) -> tuple[set[ir.Value], bool]:
    tied, pending, closed = set(), [start], True
    while pending:
        if (value := pending.pop()) in tied:
            continue
        tied.add(value)
        closed &= not value.is_graph_output()
        for node in (value.producer(), *queries.consumers(value)):
            if node is not None and node in convs:
                closed &= all(v.const_value is not None for v in queries.present_inputs(node)[1:])
            elif node is not None and queries.op(node) in _PASS_SCALE:
                pending += [*queries.present_inputs(node), node.outputs[0]]
            else:
                closed = False
    return tied, closed


def _input_peaks(site: Site) -> Array:
    """How much of its filters' range each input channel takes, at the most."""
    outputs, inputs = site.weights.shape[:2]
    peaks = np.abs(site.weights).reshape(outputs, inputs, -1).max(2)
    shares = peaks / np.maximum(peaks.max(1, keepdims=True), 1e-12)
    groups = site.node.attributes.get_int("group", 1)
    return np.asarray(shares.reshape(groups, -1, inputs).max(1).reshape(-1))

"""Writing one precision into a graph: which passes run, in what order, on which nodes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from planforge.backends.protocol import Dialect
from planforge.graph import layer_norm, opset, queries
from planforge.graph.edit import Editor
from planforge.precision import pins, unexercised
from planforge.precision.calibration.statistics import Statistics
from planforge.precision.halves import hazards, lowering, masks
from planforge.precision.quantization import block_rules, blocks, sites
from planforge.precision.quantization.blocks import Block
from planforge.precision.quantization.request import Request
from planforge.precision.quantization.sites import Site
from planforge.precision.recipe import Recipe
from planforge.precision.registry import FLOATS, PRECISIONS

_SLIGHT_SHARE = 0.001


@dataclass(frozen=True)
class Rewriter:
    statistics: Statistics
    dialect: Dialect
    pinned: pins.Pins

    def prepare(self, model: ir.Model, precision: str) -> ir.Model:
        """The steps that lose no accuracy."""
        quantized = any(queries.op(node) == "DequantizeLinear" for node in model.graph.all_nodes())
        lowest = max(PRECISIONS[precision].opset, 19 if quantized and precision != "fp32" else 0)
        model = opset.convert(model, lowest, self.dialect.max_opset)
        if precision != "fp32":
            layer_norm.fuse(model, sparing=pins.resolve(self.pinned, model.graph.all_nodes()))
        return model

    def candidates(self, model: ir.Model, precision: str) -> list[ir.Node]:
        """The nodes that `precision` can apply to, in order."""
        if precision in FLOATS:
            types = {ir.DataType.FLOAT, ir.DataType[PRECISIONS[precision].types[0]]}
            nodes = queries.data_nodes(model)
            return [n for n in nodes if any(value.dtype in types for value in n.outputs)]
        return [s.node for s in self._sites(model, precision) if not self._is_slight(s, precision)]

    def _is_slight(self, site: Site, precision: str) -> bool:
        """A classifier's head, say: quantizing it gains no time, and its error is the output's."""
        work = self.statistics.work
        slight = 0 < work.get(site.name, 0) < _SLIGHT_SHARE * sum(work.values())
        return slight and not site.is_conv and PRECISIONS[precision].needs_scales

    def _sites(self, model: ir.Model, precision: str) -> list[Site]:
        kind, seen = PRECISIONS[precision], self.statistics.histograms
        found = [s for s in sites.find(model) if not kind.needs_scales or s.activation.name in seen]
        return [site for site in found if kind.writer.suits(site, self.dialect)]

    def block_guess(self, model: ir.Model, precision: str) -> dict[str, str]:
        """The `blocks` knob at its likeliest value, where it applies."""
        applies = PRECISIONS[precision].needs_scales and self.dialect.quantization == "symmetric"
        found = blocks.find(model) if applies else []
        return {"blocks": block_rules.guess(found, self.statistics.work)} if found else {}

    def units(self, model: ir.Model, recipe: Recipe) -> list[Block]:
        """The blocks that this recipe quantizes entirely or not at all."""
        by_block = recipe.knobs.get("blocks", "weighted") != "weighted"
        return blocks.find(model) if by_block and PRECISIONS[recipe.precision].needs_scales else []

    def half_for(self, precision: str) -> str | None:
        """The precision of the nodes that are not quantized, if it is not FP32."""
        if precision in FLOATS:
            return None if precision == "fp32" else precision
        return "fp16" if "fp16" in self.dialect.precisions else None

    def apply(
        self, model: ir.Model, recipe: Recipe, simulate: bool = False
    ) -> dict[ir.Node, tuple[str, str]]:
        """Returns the nodes that were kept high, each with its precision and the reason.

        A simulated graph computes in FP32, and rounds wherever the real one would.
        """
        precision, half = recipe.precision, self.half_for(recipe.precision)
        carrying = masks.soften(model, self.statistics.peaks) if half else ()
        units = self.units(model, recipe)
        kept = self._kept_high(model, recipe, carrying, units)
        if precision not in FLOATS:
            self._quantize(model, recipe, kept, units)
        if half and (simulate or self.writes_half(model)):
            keep = {node for node, (level, _) in kept.items() if level == "fp32"}
            lowering.lower(model, ir.DataType[PRECISIONS[half].types[0]], keep, simulate)
        return {} if precision == "fp32" else kept

    def _kept_high(
        self, model: ir.Model, recipe: Recipe, masks: Collection[ir.Value], units: Sequence[Block]
    ) -> dict[ir.Node, tuple[str, str]]:
        precision, half = recipe.precision, self.half_for(recipe.precision)
        nodes = {queries.name_of(node): node for node in model.graph.all_nodes()}
        pinned = pins.resolve(self.pinned, nodes.values())
        next_up = half if half and half != precision else "fp32"
        kept: dict[ir.Node, tuple[str, str]] = {}
        if recipe.exactly is not None:
            why = "as in the earlier winner"
            kept = {nodes[n]: (level, why) for n, level in recipe.exactly.items() if n in nodes}
        else:
            risky = hazards.find(model, self.statistics.peaks, masks, half) if half else {}
            kept = {n: ("fp32", why) for n, why in risky.items() if pinned.get(str(n.name)) != half}
            for node in unexercised.in_idle_bodies(model, self.statistics.peaks):
                if str(node.name) not in pinned:
                    kept[node] = ("fp32", "calibration never took its branch")
            high, in_units = dict(recipe.high), {node for unit in units for node in unit.nodes}
            for site in self._sites(model, precision) if precision not in FLOATS else ():
                if self._is_slight(site, precision) and site.node not in in_units:
                    high[site.name] = f"it holds under {_SLIGHT_SHARE:.1%} of the compute"
                elif self.statistics.peaks.get(queries.name_of(site.activation)) == 0:
                    high[site.name] = "its input is zero in every sample"
            for name, why in high.items():
                if name in nodes and pinned.get(name) != precision:
                    kept.setdefault(nodes[name], (next_up, why))
        for name, wanted in pinned.items():
            if wanted == "fp32":
                kept[nodes[name]] = ("fp32", "precision.pin")
            elif wanted in FLOATS and not PRECISIONS[precision].is_half:
                kept.setdefault(nodes[name], (next_up, "precision.pin"))
        for node in nodes.values():
            if queries.op(node) in recipe.refused_low:
                kept[node] = ("fp32", f"the runtime refuses {node.op_type} below FP32")
        for unit in units:
            causes = (f"{node.name} of its block stays high" for node in unit.nodes if node in kept)
            why = "blocks=none" if recipe.knobs["blocks"] == "none" else next(causes, "")
            for site in unit.sites if why else ():
                if pinned.get(site.name) != precision:
                    kept.setdefault(site.node, (next_up, why))
        return kept

    def writes_half(self, model: ir.Model) -> bool:
        """Before opset 19, Q/DQ is FP32 only. The builder's flags then supply FP16."""
        quantized = any(queries.op(node) == "DequantizeLinear" for node in model.graph.all_nodes())
        return not quantized or queries.opset(model) >= 19

    def _quantize(
        self, model: ir.Model, recipe: Recipe, kept: Collection[ir.Node], units: Sequence[Block]
    ) -> None:
        editor = Editor(model)
        whole = [unit for unit in units if not any(node in kept for node in unit.nodes)]
        whole = whole if recipe.knobs.get("blocks") == "whole" else []
        chosen = [site for site in self._sites(model, recipe.precision) if site.node not in kept]
        for_fp16 = self.half_for(recipe.precision) is not None and queries.opset(model) >= 19
        request = Request(
            editor, chosen, self.statistics, recipe.knobs, self.dialect, for_fp16, whole
        )
        PRECISIONS[recipe.precision].writer.quantize(request)
        editor.finish()

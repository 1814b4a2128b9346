"""Writing one precision into a graph: which passes run, in what order, on which nodes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from planforge.backends.protocol import Dialect
from planforge.graph import layer_norm, opset, queries
from planforge.graph.edit import Editor
from planforge.io import records
from planforge.precision import pins
from planforge.precision.calibration.statistics import Statistics
from planforge.precision.halves import hazards, lowering, masks
from planforge.precision.quantization import int4, sites, smoothing, unsigned
from planforge.precision.quantization.sites import Site
from planforge.precision.quantization.symmetric import SymmetricQuantizer

HALVES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
# The first opset with all that each precision needs; 19 has Q/DQ on FP16.
_OPSETS = {"fp32": 11, "fp16": 17, "bf16": 22, "int8": 19, "fp8": 19, "int4": 21}
_SLIGHT_SHARE = 0.001


@dataclass(frozen=True)
class Recipe:
    precision: str = "fp32"
    calibration: str = "max"
    smoothing: str = "off"
    activations: str = "static"
    placement: str = "fused"
    high: dict[str, str] = field(default_factory=dict)  # node -> why it is left out
    exactly: dict[str, str] | None = None  # node -> its precision, instead of deciding afresh

    @staticmethod
    def of(
        precision: str, knobs: Mapping[str, str], high: Mapping[str, str] | None = None
    ) -> "Recipe":
        return records.parse(Recipe, {**knobs, "precision": precision, "high": high or {}})


@dataclass(frozen=True)
class Rewriter:
    statistics: Statistics
    dialect: Dialect
    pinned: pins.Pins

    def prepare(self, model: ir.Model, precision: str) -> ir.Model:
        """The steps that lose no accuracy."""
        quantized = any(queries.op(node) == "DequantizeLinear" for node in model.graph.all_nodes())
        lowest = max(_OPSETS[precision], 19 if quantized and precision != "fp32" else 0)
        model = opset.convert(model, lowest, self.dialect.max_opset)
        if precision != "fp32":
            layer_norm.fuse(model, sparing=pins.resolve(self.pinned, model.graph.all_nodes()))
        return model

    def candidates(self, model: ir.Model, precision: str) -> list[ir.Node]:
        """The nodes that `precision` can apply to, in order."""
        if precision in HALVES:
            return [n for n in queries.data_nodes(model) if n.outputs[0].dtype == ir.DataType.FLOAT]
        return [s.node for s in self._sites(model, precision) if not self._is_slight(s, precision)]

    def _is_slight(self, site: Site, precision: str) -> bool:
        """A classifier's head, say: quantizing it gains no time, and its error is the output's."""
        work = self.statistics.work
        slight = 0 < work.get(site.name, 0) < _SLIGHT_SHARE * sum(work.values())
        return slight and not site.is_conv and precision != "int4"

    def _sites(self, model: ir.Model, precision: str) -> list[Site]:
        if precision == "int4":
            return list(filter(int4.suits, sites.find(model)))
        found = [s for s in sites.find(model) if s.activation.name in self.statistics.histograms]
        if precision == "fp8":  # its convolutions need whole tiles of input channels
            return [s for s in found if not s.is_conv or s.weights.shape[1 - s.axis] % 16 == 0]
        return (
            list(filter(unsigned.suits, found))
            if self.dialect.quantization == "unsigned"
            else found
        )

    def half_for(self, precision: str) -> str | None:
        """The precision of the nodes that are not quantized, if it is not FP32."""
        if precision in HALVES or precision == "fp32":
            return precision if precision in HALVES else None
        return "fp16" if "fp16" in self.dialect.precisions else None

    def apply(
        self, model: ir.Model, recipe: Recipe, simulate: bool = False
    ) -> dict[ir.Node, tuple[str, str]]:
        """Returns the nodes that were kept high, each with its precision and the reason.

        A simulated graph computes in FP32, and rounds wherever the real one would.
        """
        precision, half = recipe.precision, self.half_for(recipe.precision)
        carrying = masks.soften(model, self.statistics.peaks) if half else ()
        kept = self._kept_high(model, recipe, carrying)
        if precision not in HALVES and precision != "fp32":
            self._quantize(model, recipe, kept)
        if half and (simulate or self.writes_half(model)):
            keep = {node for node, (level, _) in kept.items() if level == "fp32"}
            lowering.lower(model, HALVES[half], keep, simulate)
        return {} if precision == "fp32" else kept

    def _kept_high(
        self, model: ir.Model, recipe: Recipe, masks: Collection[ir.Value]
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
            high = dict(recipe.high)
            for site in self._sites(model, precision) if precision in ("int8", "fp8") else ():
                if self._is_slight(site, precision):
                    high[site.name] = f"it holds under {_SLIGHT_SHARE:.1%} of the compute"
            for name, why in high.items():
                if name in nodes and pinned.get(name) != precision:
                    kept.setdefault(nodes[name], (next_up, why))
        for name, wanted in pinned.items():
            if wanted == "fp32":
                kept[nodes[name]] = ("fp32", "precision.pin")
            elif wanted in HALVES and precision not in HALVES:
                kept.setdefault(nodes[name], (next_up, "precision.pin"))
        return kept

    def writes_half(self, model: ir.Model) -> bool:
        """Before opset 19, Q/DQ is FP32 only. The builder's flags then supply FP16."""
        quantized = any(queries.op(node) == "DequantizeLinear" for node in model.graph.all_nodes())
        return not quantized or queries.opset(model) >= 19

    def _quantize(self, model: ir.Model, recipe: Recipe, kept: Mapping[ir.Node, object]) -> None:
        editor, statistics = Editor(model), self.statistics
        chosen = [site for site in self._sites(model, recipe.precision) if site.node not in kept]
        for_fp16 = self.half_for(recipe.precision) is not None and queries.opset(model) >= 19
        if recipe.precision == "int8" and recipe.smoothing != "off":
            smoother = smoothing.Smoother(editor, statistics, float(recipe.smoothing))
            nodes = {site.node for site in chosen}
            smoother.smooth(sites.find(model), nodes)
            chosen = [site for site in sites.find(model) if site.node in nodes]
            statistics = smoother.statistics
        if recipe.precision == "int4":
            int4.quantize(editor, chosen, for_fp16)
        elif self.dialect.quantization == "unsigned":
            quantizer = unsigned.UnsignedQuantizer(editor, statistics, recipe.calibration)
            quantizer.quantize(chosen, dynamic=recipe.activations == "dynamic")
        else:
            symmetric = SymmetricQuantizer(
                editor, statistics, recipe.precision, recipe.calibration, for_fp16
            )
            symmetric.quantize(chosen, fuse_residuals=recipe.placement == "fused")
        editor.finish()

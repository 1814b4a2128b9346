"""The exported graph, rewritten as a route's graph knobs say."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from planforge import folders
from planforge.backends.protocol import Dialect, Refused
from planforge.graph import files, layer_norm, opset, walk
from planforge.graph.facts import Export, Variant
from planforge.precision import fp16_hazards, lowering, masks, work
from planforge.precision.statistics import Statistics

_NAMES = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}
_OLDEST_OPSET = 11


@dataclass(frozen=True)
class VariantWriter:
    export: Export
    statistics: Statistics
    dialect: Dialect

    def __call__(self, knobs: Mapping[str, str], folder: Path) -> Variant:
        precision = knobs.get("precision", "fp32")
        model = files.load(self.export.graph)
        exported_opset = walk.opset(model)
        lowest = _OLDEST_OPSET if precision == "fp32" else layer_norm.OPSET
        model = opset.convert(model, lowest, self.dialect.max_opset)
        kept: dict[ir.Node, str] = {}
        if precision == "fp16":
            layer_norm.fuse(model)
            peaks = self.statistics.peaks
            kept = fp16_hazards.find(model, peaks, masks.soften(model, peaks))
            lowering.lower(model, ir.DataType.FLOAT16, kept)
        share = work.shares(model, self.statistics.work, _precision_of)
        if precision != "fp32" and precision not in share:
            reasons = "".join(f"\n  {node.name}: {why}" for node, why in list(kept.items())[:8])
            raise Refused(f"none of the model's compute can run in {precision}.{reasons}")
        if walk.opset(model) == exported_opset and precision == "fp32":
            folders.link_files(self.export.graph, folder)
        else:
            files.save(model, folder)
        kept = {node: why for node, why in kept.items() if node.graph is not None}
        return Variant(
            tuple(map(walk.name_of, model.graph)),
            share,
            {walk.name_of(node): why for node, why in kept.items()},
            tuple(str(value.name) for node in kept for value in node.outputs),
        )


def _precision_of(node: ir.Node) -> str:
    return _NAMES.get(node.outputs[0].dtype or ir.DataType.FLOAT, "fp32")

"""The exported graph, rewritten as a route's graph knobs say."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from planforge.backends.protocol import Refused
from planforge.graph import cleanup, expansion, files, gemms, noise, queries
from planforge.graph.metadata import Export
from planforge.io import folders
from planforge.precision import operation_counts
from planforge.precision.apply import Rewriter
from planforge.precision.quantization import integer_products
from planforge.precision.recipe import EXPANDED, IN_FP32, Recipe, Workarounds, ops_with
from planforge.precision.registry import PRECISIONS
from planforge.precision.sensitivity.ladder import Ladder
from planforge.rewrites import registry
from planforge.rewrites.packing import nan_probe
from planforge.rewrites.packing.pack_tokens import PackTokens
from planforge.rewrites.packing.packing_study import Study
from planforge.variants.lineage import Lineage
from planforge.variants.variant import Variant
from planforge.variants.workarounds import before_recurrences

_WITH_SCALES = [one.name for one in PRECISIONS.values() if one.needs_scales]
_WORTH_COLLECTING = 200 << 20  # bytes


@dataclass(frozen=True)
class VariantWriter:
    export: Export
    rewriter: Rewriter
    ladders: Mapping[str, Ladder]
    fixed_dims: Mapping[str, int] = field(default_factory=dict)
    kept_high: dict[str, str] | None = None  # an earlier winner's, in place of the ladder
    plain_gemms: bool = False  # see `Dialect.refits_transposed`
    with_noise: bool = False  # real random ops, in place of the export's repeatable noise
    packing: Study | None = None
    workarounds: Workarounds = field(default_factory=dict)

    def recipe(self, knobs: Mapping[str, str]) -> Recipe:
        precision = knobs.get("precision", "fp32")
        if self.kept_high is not None:
            return Recipe(precision, knobs, exactly=self.kept_high)
        rung = int(knobs.get(f"{precision}_rung", 0))
        return Recipe(precision, knobs, self.ladders.get(precision, Ladder()).high(rung, precision))

    def __call__(self, knobs: Mapping[str, str], folder: Path) -> Variant:
        variant = self._write(knobs, folder)
        if sum(file.stat().st_size for file in self.export.graph.iterdir()) > _WORTH_COLLECTING:
            gc.collect()  # a model is full of cycles, and would stay in memory beside its engine
        return variant

    def _write(self, knobs: Mapping[str, str], folder: Path) -> Variant:
        recipe = replace(self.recipe(knobs), refused_low=ops_with(IN_FP32, self.workarounds))
        rewriter = self.rewriter
        model = files.load(self.export.graph)
        exported_opset = queries.opset(model)
        # Before the precision, so that it has no rounding to see through. It keeps all names.
        if packed := knobs.get(PackTokens.name) == "on":
            result = PackTokens(dialect=rewriter.dialect, study=self.packing)(model)
            if not result.modified:
                raise Refused("the model cannot be packed.")
            model = result.model
        model = rewriter.prepare(model, recipe.precision)
        if edited := expansion.expand(model, ops_with(EXPANDED, self.workarounds).__contains__):
            cleanup.infer_types(model)
        edited |= self.plain_gemms and gemms.untranspose(model)
        rewrites = registry.chosen(
            {**knobs, PackTokens.name: "off"}, rewriter.dialect, self.fixed_dims
        )
        for rewrite in (one for one in rewrites if one.before_precision):
            edited |= rewrite.apply_to(model).modified
        for rewrite in rewrites if recipe.precision in _WITH_SCALES else ():
            recipe = replace(recipe, high={**recipe.high, **rewrite.unquantized(model)})
        recipe = replace(
            recipe, high={**recipe.high, **before_recurrences(model, recipe.refused_low)}
        )
        kept = {n: k for n, k in rewriter.apply(model, recipe).items() if n.graph is not None}
        in_fp32 = [node for node, (level, _) in kept.items() if level == "fp32"]
        half = rewriter.half_for(recipe.precision)
        by_flag = half if half and not rewriter.writes_half(model) else None
        share = operation_counts.shares(model, rewriter.statistics.work, by_flag, in_fp32)
        if recipe.precision != "fp32" and not {recipe.precision, *_WITH_SCALES} & set(share):
            reasons = "".join(
                f"\n  {node.name}: {why}" for node, (_, why) in list(kept.items())[:8]
            )
            raise Refused(f"none of the model's compute can run in {recipe.precision}.{reasons}")
        if packed:
            nan_probe.add_before_quantizers(model)
        lineage, pinned = Lineage(model), list(map(queries.name_of, in_fp32))
        # After the precision, because they rename what the statistics know by name.
        rewritten = recipe.precision != "fp32" or edited or packed
        for rewrite in (one for one in rewrites if not one.before_precision):
            if (result := rewrite(model)).modified:
                model, rewritten = result.model, True
        heirs = lineage.heirs(pinned, model)
        keep_fp32 = tuple(value.name for node in heirs for value in node.outputs if value.name)
        if recipe.precision == "int8" and rewriter.dialect.quantization == "unsigned":
            integer_products.fuse(model)
        if self.with_noise and (random_nodes := self.export.facts().random_nodes):
            noise.restore(model, random_nodes)
            rewritten = True
        if queries.opset(model) == exported_opset and not rewritten:
            folders.link_files(self.export.graph, folder)
        else:
            files.save(model, folder)
        return Variant(
            tuple(map(queries.name_of, model.graph)),
            share,
            tuple(sorted({*share, *filter(None, [half])} - {"fp32"})),
            {queries.name_of(node): f"{level}: {why}" for node, (level, why) in kept.items()},
            keep_fp32,
            dict(self.workarounds),
        )

"""The precisions that are known to gain nothing on this model, and so get no build."""

from collections.abc import Collection

from planforge.graph import files, queries
from planforge.precision.registry import FLOATS, PRECISIONS
from planforge.tuning.context import Context

_FEW_ROWS = 64  # up to this many uses of a weight in a call, reading it takes longer than using it
_HALF_SCALES = 19  # the first opset with Q/DQ on FP16


def find(context: Context, precisions: Collection[str]) -> dict[str, str]:
    """Each with the reason."""
    quantized = [PRECISIONS[name] for name in precisions if name not in FLOATS]
    rewriter, found = context.writer.rewriter, {}
    total = sum(rewriter.statistics.work.values())
    if not (quantized and total):
        return {}
    model = files.load(context.job.export.graph)
    products = [node for node in model.graph if queries.op(node) in ("MatMul", "Gemm")]
    in_products = sum(rewriter.statistics.work.get(queries.name_of(n), 0) for n in products)
    weights = sum(
        value.const_value.size
        for node in products
        for value in node.inputs[:2]
        if value is not None and value.const_value is not None
    )
    per_call = in_products / rewriter.statistics.samples * context.workload.samples_per_call
    is_transformer = "attention" in context.job.export.facts().traits and in_products > total / 2
    for kind in quantized:
        if not kind.needs_scales and per_call > _FEW_ROWS * weights:
            found[kind.name] = "it shrinks only the weights, and they are not what takes the time"
        elif kind.needs_scales and is_transformer and rewriter.dialect.max_opset < _HALF_SCALES:
            found[kind.name] = "this runtime runs a quantized transformer slower than one in FP16"
    return found

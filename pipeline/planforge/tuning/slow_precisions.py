"""What is known of the quantized precisions' speed on this model, before any build."""

from collections.abc import Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from planforge.graph import files, queries
from planforge.graph.input_sizes import InputSizes
from planforge.precision.quantization import block_rules, blocks
from planforge.precision.registry import FLOATS, PRECISIONS
from planforge.tuning.context import Context

_FEW_ROWS = 64  # up to this many uses of a weight in a call, reading it takes longer than using it


@dataclass(frozen=True)
class Outlook:
    slow: dict[str, str] = field(default_factory=dict)  # those that gain nothing, with the reason
    likeliest: str = "fp16"


def find(context: Context, precisions: Collection[str], packs: bool) -> Outlook:
    """`packs` is whether the first guess does."""
    quantized = [PRECISIONS[name] for name in precisions if name not in FLOATS]
    rewriter, found = context.writer.rewriter, {}
    total = sum(rewriter.statistics.work.values())
    if not (quantized and total):
        return Outlook()
    model = files.load(context.job.export.graph)
    products = [node for node in model.graph if queries.op(node) in ("MatMul", "Gemm")]
    in_products = sum(rewriter.statistics.work.get(queries.name_of(n), 0) for n in products)
    weights = sum(
        value.const_value.size
        for node in products
        for value in node.inputs[:2]
        if value is not None and value.const_value is not None
    )
    calls = rewriter.statistics.samples / context.workload.samples_per_call
    per_call = in_products / calls
    is_transformer = "attention" in context.job.export.facts().traits and in_products > total / 2
    obstacle = _obstacle(context, model, calls, packs) if is_transformer else ""
    for kind in quantized:
        if not kind.needs_scales and per_call > _FEW_ROWS * weights:
            found[kind.name] = "it shrinks only the weights, and they are not what takes the time"
        elif kind.needs_scales and obstacle and not rewriter.dialect.quantizes_halves:
            found[kind.name] = obstacle
    can_win = is_transformer and not obstacle and rewriter.dialect.compiles
    # INT8 takes a simulation first and may fail, so a short budget would end with nothing better.
    goes_first = can_win and not packs and context.job.clock.seconds is None
    return Outlook(found, "int8" if goes_first else "fp16")


def _obstacle(context: Context, model: ir.Model, calls: float, packs: bool) -> str:
    found, sizes = blocks.find(model), InputSizes(model)
    lengths = {sizes.of(block.attention.operands[2])[2] for block in found}
    ranges = [
        (shapes.min[axis], shapes.max[axis])
        for source, axis in filter(None, map(sizes.sources.get, lengths))
        for shapes in (p.shapes[queries.name_of(source)] for p in context.template.profiles)
    ]
    varies = any(shortest < longest for shortest, longest in ranges)
    if (varies or packs) and not context.writer.rewriter.dialect.fuses_any_length:
        what = "whose length varies" if varies else "on packed rows"
        return f"this runtime does not fuse attention {what}, and it is slow unfused"
    work = {name: count / calls for name, count in context.writer.rewriter.statistics.work.items()}
    return block_rules.obstacle(found, work, max((longest for _, longest in ranges), default=0))

"""Getting past the nodes that a runtime refuses, by asking it again after each change."""

import textwrap
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir

from planforge.backends.protocol import NodeRefused, Refused
from planforge.graph import files, queries
from planforge.precision.recipe import EXPANDED, IN_FP32, Workarounds
from planforge.variants.variant import Variant

_LONGEST_REASON = 200
_RECURRENT = ("GRU", "LSTM", "RNN")
_Result = TypeVar("_Result")


def until_accepted(
    write: Callable[[Workarounds], tuple[Path, Variant]],
    attempt: Callable[[Path, Variant], _Result],
) -> _Result:
    """`write` returns a graph with these workarounds, and `attempt` gives it to the runtime."""
    graph, variant = write({})
    while True:
        try:
            return attempt(graph, variant)
        except NodeRefused as refusal:
            if (known := _next(refusal, graph, variant)) == variant.workarounds:
                raise
            try:
                graph, variant = write(known)
            except Refused:  # the op has no definition, or was all that could be lowered
                raise refusal from None


def _next(refusal: NodeRefused, graph: Path, variant: Variant) -> Workarounds:
    """For all nodes of the op, as a parser may stop at the first. FP32 comes before an expansion,
    whose steps would each be rounded."""
    named = (n for n in files.load(graph).graph.all_nodes() if n.name == refusal.node)
    op, known = refusal.op or next(map(queries.op, named), ""), variant.workarounds
    tried = known.get(op, "").partition(":")[0]
    if not op or tried == EXPANDED:
        return known
    remedy = IN_FP32 if variant.reduced_precisions and not tried else EXPANDED
    reason = textwrap.shorten(refusal.reason, _LONGEST_REASON)
    return {**known, op: f"{remedy}: {reason}"}


def before_recurrences(model: ir.Model, in_fp32: Collection[str]) -> dict[str, str]:
    """The nodes that lead to a recurrent op in FP32. TensorRT cannot compile a cast among them."""
    found: dict[str, str] = {}
    for node in reversed(model.graph):
        for reader in (one for value in node.outputs for one in queries.consumers(value)):
            op = queries.op(reader)
            if (op in _RECURRENT and op in in_fp32) or reader.name in found:
                found[queries.name_of(node)] = "it leads to a recurrent op that stays in FP32"
    return found

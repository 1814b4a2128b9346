"""A model's graph in any precision, outside a project, to see whether a runtime takes it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from planforge.backends.protocol import BuildRequest, Dialect, EngineSpec
from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from planforge.graph.metadata import Export
from planforge.io import digests
from planforge.io.frames import Arrays
from planforge.precision.apply import Rewriter
from planforge.precision.calibration.observing import observe
from planforge.precision.calibration.statistics import Statistics
from planforge.precision.recipe import Workarounds
from planforge.precision.registry import PRECISIONS
from planforge.variants import workarounds
from planforge.variants.variant import Variant
from planforge.variants.writer import VariantWriter


def writer_for(
    export: Export, dialect: Dialect, precision: str, feeds: Iterable[Arrays]
) -> VariantWriter:
    """`feeds` are read only if the precision needs them."""
    statistics = Statistics(0)
    if precision != "fp32" and export.runnable:
        samples = (Sample(feed, (Row("a random input"),)) for feed in feeds)
        statistics = observe(export.runnable, samples, Layout(), PRECISIONS[precision].needs_scales)
    return VariantWriter(export, Rewriter(statistics, dialect, {}), {})


def accepted_variant(
    writer: VariantWriter,
    knobs: Mapping[str, str],
    spec: EngineSpec,
    scratch: Path,
    attempt: Callable[[BuildRequest], None],
) -> Variant:
    """The graph that `attempt` took, with the workarounds that a search would find."""

    def write(changes: Workarounds) -> tuple[Path, Variant]:
        graph = scratch / digests.of_value(changes)
        return graph, replace(writer, workarounds=changes)(knobs, graph)

    def offer(graph: Path, variant: Variant) -> Variant:
        attempt(request_for(graph, variant, spec))
        return variant

    return workarounds.until_accepted(write, offer)


def request_for(graph: Path, variant: Variant, spec: EngineSpec) -> BuildRequest:
    return BuildRequest(
        str(graph), spec, variant.node_names, variant.reduced_precisions, variant.keep_fp32
    )

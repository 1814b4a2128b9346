"""The export stage: a clean FP32 graph, checked against its source."""

import tempfile
from pathlib import Path

import numpy as np

from planforge import digests, records
from planforge.accuracy.losses import relative_error
from planforge.data.synthetic import random_feed
from planforge.errors import PlanforgeError
from planforge.frames import Arrays
from planforge.graph import cleanup, files, interface
from planforge.graph.facts import Export, ModelFacts
from planforge.graph.reference import Reference, ReferenceFailed
from planforge.locating import Locate
from planforge.shapes.signature import Signature, format_shape
from planforge.sources import onnx_file
from planforge.sources.settings import ModelSettings
from planforge.sources.source import Source

_TOLERANCE = 1e-3
# Sizes for the first axis, and for the other dynamic axes. Models that downsample need large ones.
_SIZES = (((1, 16), (3, 32)), ((1, 224), (3, 256)), ((2, 4), (3, 4)))

Check = tuple[Arrays, Arrays]


def export(settings: ModelSettings, locate: Locate, destination: Export) -> ModelFacts:
    with tempfile.TemporaryDirectory() as scratch:
        source = onnx_file.fetch(settings, locate, Path(scratch))
        model = source.model
        cleanup.normalize(model)
        checks = _run_source(source, interface.signature(model))
        if checks:  # a model that no generated input suits is not rewritten, as nothing could tell
            cleanup.fold_constants(model)
        signature, traits = interface.signature(model), interface.traits(model)
        files.save(model, destination.graph)
    exported = Reference(destination.graph)
    for feed, expected in checks:
        shapes = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in feed.items())
        actual = exported.run(feed, f"inputs of shape {shapes}, though its source runs")
        _compare(signature, feed, expected, actual, shapes)
    facts = ModelFacts(signature, traits, digests.of_folder(destination.graph), source.origin)
    records.write(destination.facts_file, facts)
    return facts


def _run_source(source: Source, signature: Signature) -> list[Check]:
    rng = np.random.default_rng(0)
    best: list[Check] = []
    for attempt in _SIZES:
        checks = []
        for first, rest in attempt:
            sizes = {d: rest for s in signature.inputs for d in s.dims if isinstance(d, str)}
            sizes |= {s.dims[0]: first for s in signature.inputs if s.dims and s.dims[0] in sizes}
            feed = random_feed(signature, sizes, rng)
            try:
                checks.append((feed, source.run(feed)))
            except ReferenceFailed:
                continue
        best = max(best, checks, key=len)
        if len(best) == len(attempt):
            break
    return best


def _compare(signature: Signature, feed: Arrays, expected: Arrays, actual: Arrays, at: str) -> None:
    sizes = signature.sizes(feed)
    advice = (
        "A size was probably traced as a constant. Export again with that dimension dynamic and "
        "an example larger than 1."
    )
    for spec in signature.outputs:
        ours, theirs = actual[spec.name], expected[spec.name]
        declared = [sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in spec.dims]
        contradicts = len(declared) == ours.ndim and any(
            isinstance(dim, int) and dim != size
            for dim, size in zip(declared, ours.shape, strict=True)
        )
        if contradicts or ours.shape != theirs.shape:
            wanted = format_shape(declared if contradicts else theirs.shape)
            raise PlanforgeError(
                f"with {at}, output {spec.name!r} has shape {format_shape(ours.shape)} instead of "
                f"{wanted}. {advice}"
            )
        # Generated inputs may be outside the model's domain. Real ones are checked later.
        finite = np.isfinite(theirs)
        error = relative_error(ours[finite].astype(np.float64), theirs[finite].astype(np.float64))
        if not error <= _TOLERANCE:
            raise PlanforgeError(
                f"with {at}, the exported output {spec.name!r} differs from its source's by "
                f"{error:.3g} (the limit is {_TOLERANCE}). {advice}"
            )

"""The export stage: a clean FP32 graph, checked against its source."""

import functools
import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from planforge.backends.protocol import ONNX_FILE
from planforge.data.formats.synthetic import random_feed
from planforge.data.settings import ImageSettings
from planforge.errors import ConfigError, PlanforgeError
from planforge.graph import cleanup, declared_shapes, files, input_types, interface, queries
from planforge.graph.metadata import Export, ModelFacts
from planforge.graph.reference import Reference, ReferenceFailed
from planforge.io import digests, records
from planforge.io.frames import Arrays
from planforge.locating import Locate
from planforge.losses import relative_error
from planforge.rewrites import registry as rewrites
from planforge.shapes.signature import Signature, format_shape
from planforge.sources import onnx_file
from planforge.sources.settings import ModelSettings
from planforge.sources.source import Source

_TOLERANCE = 1e-3
# Sizes for the first axis, and for the other dynamic axes. Models that downsample need large ones.
_SIZES = (((1, 16), (3, 32)), ((1, 224), (3, 256)), ((2, 4), (3, 4)))
_ADVICE = "A size was probably traced as a constant: export again with that dimension dynamic."

Check = tuple[Arrays, Arrays]


def export(
    settings: ModelSettings, locate: Locate, destination: Export, image: ImageSettings | None = None
) -> ModelFacts:
    """`image` is needed only for a uint8 input."""
    narrow = functools.partial(_narrow_inputs, settings, image or ImageSettings())
    with tempfile.TemporaryDirectory() as scratch:
        source = _fetch(settings, locate, Path(scratch))
        signature, traits = _write(source, destination.graph, narrow)
        if settings.twin:
            twin = onnx_file.fetch(ModelSettings(path=settings.twin), locate, Path(scratch))
            _check_twin(settings.twin, signature, *_write(twin, destination.twin, narrow))
    facts = ModelFacts(signature, traits, digests.of_folder(destination.graph), source.origin)
    records.write(destination.facts_file, facts)
    return facts


def _fetch(settings: ModelSettings, locate: Locate, scratch: Path) -> Source:
    if settings.source == "onnx":
        return onnx_file.fetch(settings, locate, scratch)
    for library in settings.libraries:
        if importlib.util.find_spec(library) is None:
            problem = f"{library} is not installed."
            raise ConfigError(
                "model.source", settings.source, problem, "install the `torch` extra."
            )
    from planforge.sources import torch_export

    return torch_export.fetch(settings, locate)


def _write(
    source: Source, folder: Path, narrow: Callable[[Path], None]
) -> tuple[Signature, tuple[str, ...]]:
    model = source.model
    cleanup.normalize(model)
    has_plugins = any(map(queries.is_plugin, model.graph.all_nodes()))
    checks = [] if has_plugins else _run_source(source, interface.signature(model))
    if checks:  # what cannot be checked is not rewritten
        declared_shapes.drop_if_wrong(
            model, [{n: a.shape for n, a in feed.items()} for feed, _ in checks]
        )
        cleanup.fold_constants(model)
        declared_shapes.resolve_reshapes(model)
    signature = interface.signature(model)
    files.save(model, folder)
    exported = Reference(folder)
    for feed, expected in checks:
        shapes = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in feed.items())
        actual = exported.run(feed, f"{shapes} after export, though its source runs. {_ADVICE}")
        _compare(signature, feed, expected, actual, shapes)
    del exported
    narrow(folder)
    model = files.load(folder)
    return interface.signature(model), interface.traits(model) + rewrites.traits(model)


def _narrow_inputs(settings: ModelSettings, image: ImageSettings, folder: Path) -> None:
    if settings.input_types:
        model, std = files.load(folder), np.array(image.std)
        gain, offset = 1 / (image.divisor * std), -np.array(image.mean) / std
        input_types.narrow(model, settings.input_types, gain.tolist(), offset.tolist())
        ir.save(model, folder / ONNX_FILE)


def _check_twin(path: str, model: Signature, twin: Signature, traits: tuple[str, ...]) -> None:
    def described(signature: Signature) -> list[str]:
        return [f"{spec.name} {spec.dtype}" for spec in (*signature.inputs, *signature.outputs)]

    if "plugins" in traits:
        raise ConfigError("model.twin", path, "it has plugin ops too.", "export it without them.")
    if sorted(described(model)) != sorted(described(twin)):
        problem = f"its inputs and outputs are {described(twin)}, not {described(model)}."
        raise ConfigError("model.twin", path, problem, "export it with the same names and types.")


def _run_source(source: Source, signature: Signature) -> list[Check]:
    rng = np.random.default_rng(0)
    if source.sizes:
        feeds = [random_feed(signature, sizes, rng) for sizes in source.sizes]
        return [(feed, source.run(feed)) for feed in feeds]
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
                f"{wanted}. {_ADVICE}"
            )
        # Generated inputs may be outside the model's domain. Real ones are checked later.
        finite = np.isfinite(theirs)
        error = relative_error(ours[finite].astype(np.float64), theirs[finite].astype(np.float64))
        if not error <= _TOLERANCE:
            raise PlanforgeError(
                f"with {at}, the exported output {spec.name!r} differs from its source's by "
                f"{error:.3g} (the limit is {_TOLERANCE}). {_ADVICE}"
            )

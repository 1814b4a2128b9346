"""The export stage: a clean FP32 graph, checked against its source."""

import functools
import importlib.util
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from planforge import progress
from planforge.backends.protocol import ONNX_FILE
from planforge.data.settings import ImageSettings
from planforge.errors import ConfigError, PlanforgeError
from planforge.graph import (
    cleanup,
    declared_shapes,
    default_inputs,
    files,
    input_types,
    interface,
    noise,
    opset,
    queries,
    widening,
)
from planforge.graph.metadata import Export, ModelFacts, RandomNode
from planforge.graph.reference import Reference
from planforge.io import digests, records
from planforge.io.frames import Arrays
from planforge.locating import Locate
from planforge.rewrites import registry as rewrites
from planforge.shapes.signature import Signature
from planforge.sources import appending, comparing, onnx_file
from planforge.sources.comparing import Run
from planforge.sources.settings import ModelSettings
from planforge.sources.source import Source

_TOLERANCE = 1e-3
_FP16_TOLERANCE = 0.02  # the source's own rounding is in the difference
_NODES_A_SECOND, _BYTES_A_SECOND = 200, 70e6  # on two cores, for the estimate
_UNFAITHFUL = (
    "The graph does not compute what its source does. Look for state that changes between calls, "
    "or for a branch on a tensor's values, which an exporter records only one side of."
)


def export(
    settings: ModelSettings, locate: Locate, destination: Export, image: ImageSettings | None = None
) -> ModelFacts:
    """`image` is needed only for a uint8 input."""
    adapt = functools.partial(_adapt_ends, settings, locate, image or ImageSettings())
    with tempfile.TemporaryDirectory() as scratch:
        source = _fetch(settings, locate, Path(scratch))
        with progress.step("checking and simplifying the graph", seconds=_seconds(source.model)):
            facts = _write(source, destination.graph, settings.overridden_inputs, adapt)
        if settings.twin:
            twin = onnx_file.fetch(ModelSettings(path=settings.twin), locate, Path(scratch))
            kept = set(settings.overridden_inputs).intersection(default_inputs.names(twin.model))
            with progress.step("checking and simplifying the twin", seconds=_seconds(twin.model)):
                found = _write(twin, destination.twin, kept, adapt)
            _check_twin(settings.twin, facts.signature, found.signature, found.traits)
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


def _seconds(model: ir.Model) -> float:
    size = sum(tensor.nbytes for tensor in files.weights(model))
    return model.graph.num_nodes() / _NODES_A_SECOND + size / _BYTES_A_SECOND


def _write(
    source: Source, folder: Path, overridden: Collection[str], adapt: Callable[[Path], None]
) -> ModelFacts:
    source = _with_outputs_apart(source)
    model = source.model
    frozen = default_inputs.freeze(model, overridden)
    cleanup.normalize(model)
    noisy, random_nodes = noise.noisy_outputs(model), tuple[RandomNode, ...]()
    if noisy:
        model = opset.convert(model, noise.OPSET, sys.maxsize)
        random_nodes = noise.equalize(model)
        cleanup.infer_types(model)
    has_plugins = any(map(queries.is_plugin, model.graph.all_nodes()))
    runs = [] if has_plugins else _runs(source, model, noisy, folder)
    if runs:  # what cannot be checked is not rewritten
        comparing.check_batch_is_dynamic(interface.signature(model), runs)
        shapes = [{n: a.shape for n, a in (run.outputs | run.feed).items()} for run in runs]
        declared_shapes.drop_if_wrong(model, shapes)
        _save_simplified(model, runs, folder, is_traced=bool(source.sizes))
    else:
        _save(model, folder)
    adapt(folder)
    model = files.load(folder)
    if noisy and not set(noisy) <= {value.name for value in model.graph.outputs}:
        noisy = {str(value.name) for value in model.graph.outputs}  # they were appended
    traits = interface.traits(model) + rewrites.traits(model)
    digest = digests.of_folder(folder)
    return ModelFacts(
        interface.signature(model),
        traits,
        digest,
        source.origin,
        random_nodes,
        tuple(sorted(noisy)),
        frozen,
    )


def _with_outputs_apart(source: Source) -> Source:
    copies = cleanup.separate_outputs(source.model)

    def run(feed: Arrays) -> Arrays:
        outputs = {n: a for n, a in source.run(feed).items() if n not in copies.values()}
        return outputs | {name: feed[origin] for name, origin in copies.items()}

    return replace(source, run=run) if copies else source


def _save(model: ir.Model, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # an earlier attempt's
    files.save(model, folder)


def _runs(source: Source, model: ir.Model, noisy: Collection[str], folder: Path) -> list[Run]:
    """The source's own noise is never the same twice, so `noisy` outputs are `model`'s."""
    signature = interface.signature(model)
    if not noisy:
        return comparing.generated_runs(source.run, signature, source.sizes)
    _save(model, folder)
    equalized = Reference(folder)

    def run(feed: Arrays) -> Arrays:
        return source.run(feed) | equalized.run(feed, "a generated input", list(noisy))

    return comparing.generated_runs(run, signature, source.sizes)


def _save_simplified(model: ir.Model, runs: list[Run], folder: Path, is_traced: bool) -> None:
    """A step that fails or changes the outputs is left out, as the model is valid without it."""
    attempts: list[tuple[Callable[[ir.Model], None], ...]] = [(_fold,), ()]
    if widening.applies(model):
        attempts.insert(0, (widening.widen, _fold))
    for steps in attempts:
        copy = model.clone()
        try:
            for step in steps:
                step(copy)
        except (RuntimeError, ValueError):
            continue
        _save(copy, folder)
        tolerance = _FP16_TOLERANCE if widening.widen in steps else _TOLERANCE
        if not (found := comparing.differences(folder, runs, tolerance)):
            return
    by_size = is_traced and len(found) < len(runs)
    raise PlanforgeError(f"{found[0]} {comparing.TRACED if by_size else _UNFAITHFUL}")


def _fold(model: ir.Model) -> None:
    cleanup.fold_constants(model)
    declared_shapes.resolve_reshapes(model)


def _adapt_ends(
    settings: ModelSettings, locate: Locate, image: ImageSettings, folder: Path
) -> None:
    """These change what the graph takes and returns, so they follow its comparison."""
    if settings.embedding or settings.nms:
        ir.save(appending.append(settings, locate, files.load(folder)), folder / ONNX_FILE)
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

"""A PyTorch module as ONNX."""

import inspect
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from planforge import progress, user_code
from planforge.data.formats.synthetic import random_feed
from planforge.errors import ConfigError, PlanforgeError, choices
from planforge.graph.reference import ReferenceFailed
from planforge.io.frames import Arrays
from planforge.locating import Locate
from planforge.shapes.signature import Signature, TensorSpec
from planforge.sources import torch_models
from planforge.sources.settings import ModelSettings
from planforge.sources.source import Source

_OPSET = 18  # the exporter's own; each target converts from it
_START_SECONDS, _MODULES_A_SECOND = 4, 50  # of a trace, for the estimate


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes and returns plain tuples of tensors."""

    def __init__(self, model: Any, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs
        self.by_name = set(inputs) <= set(inspect.signature(model.forward).parameters)

    def named(self, *tensors: Any) -> dict[str, Any]:
        named = dict(zip(self.inputs, tensors, strict=True))
        result = self.model(**named) if self.by_name else self.model(*tensors)
        if isinstance(result, Mapping):
            found = {k: v for k, v in result.items() if isinstance(v, torch.Tensor)}
            for name in set(self.outputs) - set(found):
                problem = f"the model returns no tensor {name!r}."
                raise ConfigError("model.outputs", self.outputs, problem, choices(name, found))
            return {name: found[name] for name in self.outputs or found}
        results = list(result) if isinstance(result, (tuple, list)) else [result]
        numbered = [f"output_{index}" for index in range(len(results))]
        names = self.outputs or (["output"] if len(results) == 1 else numbered)
        if len(names) != len(results) or not all(isinstance(r, torch.Tensor) for r in results):
            problem = f"the model returns {', '.join(type(r).__name__ for r in results)}."
            raise ConfigError("model.outputs", names, problem, "return tensors, and name each one.")
        return dict(zip(names, results, strict=True))

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self.named(*tensors).values())


@dataclass(frozen=True)
class _Runnable:
    flat: _Flat
    specs: tuple[TensorSpec, ...]
    run: Callable[[Arrays], Arrays]
    origin: dict[str, str]
    sizes: tuple[dict[str, int], ...]  # the example's first
    unset: dict[str, Any]

    def feed(self, sizes: dict[str, int]) -> Arrays:
        return random_feed(Signature(self.specs, ()), sizes, np.random.default_rng(0))

    def refuse_random(self, outputs: Iterable[str]) -> None:
        """Weights that the files lack are drawn at random, and FP32 would agree with itself."""
        if not self.unset:
            return
        drawn = [(one, one.data) for one in self.unset.values()]
        for parameter, values in drawn:  # NaN shows which outputs they reach
            parameter.data = torch.full_like(values, torch.nan)
        found = self.run(self.feed(self.sizes[0]))
        for parameter, values in drawn:
            parameter.data = values
        if random := [name for name in outputs if np.isnan(found[name]).any()]:
            raise PlanforgeError(
                f"{', '.join(random)} would come from random weights: the model's files lack "
                f"{', '.join(list(self.unset)[:4])}{' and more' * (len(self.unset) > 4)}. Name the "
                "class that they were saved from in model.architecture, or list only the other "
                "outputs in model.outputs."
            )


def fetch(settings: ModelSettings, locate: Locate) -> Source:
    own = _load(settings, locate)
    feed = own.feed(own.sizes[0])
    outputs = list(own.run(feed))
    own.refuse_random(outputs)
    seconds = _START_SECONDS + len(list(own.flat.modules())) / _MODULES_A_SECOND
    with progress.step("tracing the PyTorch module", seconds=seconds):
        model = _trace(own.flat, own.specs, feed, outputs)
    return Source(model, own.run, own.origin, own.sizes)


def outline(settings: ModelSettings, locate: Locate) -> Signature:
    """What the export will take and return, from two runs instead of a trace."""
    own = _load(settings, locate)
    first, second = (own.run(own.feed(sizes)) for sizes in (own.sizes * 2)[:2])
    own.refuse_random(list(first)[:1])  # the others may yet be left out
    names = {(size, own.sizes[1][dim]): dim for dim, size in own.sizes[0].items()}

    def spec(name: str) -> TensorSpec:
        pairs = zip(first[name].shape, second[name].shape, strict=True)
        dims = (
            a if a == b else names.get((a, b), f"{name}_dim{i}") for i, (a, b) in enumerate(pairs)
        )
        return TensorSpec(name, first[name].dtype.name, tuple(dims))

    return Signature(own.specs, tuple(map(spec, first)))


def _load(settings: ModelSettings, locate: Locate) -> _Runnable:
    loaded = torch_models.load(settings, locate)
    specs = tuple(TensorSpec(name, i.dtype, tuple(i.shape)) for name, i in loaded.inputs.items())
    flat = _Flat(
        loaded.module, list(loaded.inputs), settings.outputs or list(loaded.outputs)
    ).eval()
    batch = {spec.dims[0] for spec in specs if spec.dims}
    dims = {dim for spec in specs for dim in spec.dims if isinstance(dim, str)}
    for dim in settings.example.keys() - dims:
        problem = "model.inputs has no such dimension."
        raise ConfigError(
            f"model.example.{dim}", settings.example[dim], problem, choices(dim, dims)
        )
    # A size of 1 would be traced as a constant.
    given = loaded.example | settings.example
    example = {dim: max(given.get(dim, 2 if dim in batch else 32), 2) for dim in dims}

    def run(feed: Arrays) -> Arrays:
        try:
            with torch.no_grad():
                results = flat.named(*(torch.from_numpy(feed[spec.name]) for spec in specs))
        except PlanforgeError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
            raise ReferenceFailed(
                f"the model fails on {shapes}: {user_code.describe(error)}\n"
                "Fix: check model.inputs and model.example."
            ) from None
        return {name: tensor.numpy() for name, tensor in results.items()}

    # Tracing bakes in whatever Python computed from a size, so other sizes must be checked.
    others = (
        {d: 1 if d in batch else n * 2 for d, n in example.items()},
        {d: n + 1 if d in batch else n for d, n in example.items()},
    )
    sizes = (example, *others) if example else (example,)
    return _Runnable(flat, specs, run, loaded.origin, sizes, loaded.unset)


def _trace(
    flat: _Flat, specs: tuple[TensorSpec, ...], feed: Arrays, outputs: list[str]
) -> ir.Model:
    dynamic = tuple(
        {a: d for a, d in enumerate(s.dims) if isinstance(d, str)} or None for s in specs
    )
    for name in ("torch.onnx", "torch._export", "torch.export", "torch.fx"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                flat,
                tuple(torch.from_numpy(array) for array in feed.values()),
                input_names=list(feed),
                output_names=outputs,
                dynamic_shapes=(dynamic,) if any(dynamic) else None,
                opset_version=_OPSET,
                dynamo=True,
                optimize=False,  # its optimizer deletes small epsilons
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip()[:1200]
        raise PlanforgeError(
            f"PyTorch cannot export the model: {cause}\nFix: change that code so that torch.export "
            "can trace it, or give a dimension that it fixes a number in model.inputs."
        ) from None
    assert program is not None
    model: ir.Model = program.model
    for spec, value in zip(specs, model.graph.inputs, strict=True):
        for wanted, found in zip(spec.dims, value.shape or (), strict=True):
            if isinstance(wanted, str) and isinstance(found, int):
                raise PlanforgeError(
                    f"dimension {wanted!r} of input {spec.name!r} was baked in as {found}: the "
                    "model's "
                    "code works at that size only. Use tensor.shape instead of a fixed number "
                    "there."
                )
        value.shape = ir.Shape(spec.dims)
    return model

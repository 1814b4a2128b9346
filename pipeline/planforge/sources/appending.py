"""`model.embedding` and `model.nms`: the steps that the config appends to a graph."""

import posixpath
import sys
from pathlib import Path

import onnx_ir as ir

from planforge import hub
from planforge.errors import ConfigError
from planforge.graph import cleanup, heads, interface, opset, queries
from planforge.io.records import plain
from planforge.locating import Locate
from planforge.processing import box_layouts
from planforge.sources.settings import (
    DenseSettings,
    EmbeddingSettings,
    ModelSettings,
    NmsSettings,
)

_ACTIVATIONS = {"tanh": "Tanh", "relu": "Relu", "sigmoid": "Sigmoid", "identity": None}


def append(settings: ModelSettings, locate: Locate, model: ir.Model) -> ir.Model:
    if queries.opset(model) < heads.OPSET:
        model = opset.convert(model, heads.OPSET, sys.maxsize)
    if settings.embedding:
        layers = [_dense(one, settings, locate) for one in settings.embedding.dense]
        _pool(model, settings.embedding, layers)
    if settings.nms:
        _suppress(model, settings.nms)
    cleanup.infer_types(model)
    return model


def _pool(model: ir.Model, settings: EmbeddingSettings, layers: list[heads.Dense]) -> None:
    tokens = [value for value in model.graph.outputs if value.shape and len(value.shape) == 3]
    masks = [value for value in model.graph.inputs if "mask" in str(value.name).lower()]
    if not tokens or len(masks) != 1:
        problem = "the model needs an attention mask, and an output of [batch, tokens, features]."
        raise ConfigError("model.embedding", plain(settings), problem, "set it to null.")
    heads.pool(
        model,
        tokens[0],
        masks[0],
        settings.pooling,
        layers,
        settings.normalize,
        settings.dimensions,
    )


def _dense(layer: DenseSettings, settings: ModelSettings, locate: Locate) -> heads.Dense:
    from safetensors.numpy import load_file

    path: Path = (
        hub.download(settings.repo, settings.revision, posixpath.normpath(layer.path))
        if settings.repo
        else locate(layer.path)
    )
    weights = load_file(path)
    return heads.Dense(
        weights["linear.weight"], weights.get("linear.bias"), _ACTIVATIONS[layer.activation]
    )


def _suppress(model: ir.Model, settings: NmsSettings) -> None:
    signature = interface.signature(model)
    layout = box_layouts.recognise(signature)
    if layout is None or layout.settings.nms is None:
        problem = f"the model returns {', '.join(map(str, signature.outputs))}, unlike a YOLO."
        fix = "set it to null, and describe the outputs in the gate's `detection`, with its `nms`."
        raise ConfigError("model.nms", plain(settings), problem, fix)
    candidates = signature.outputs[0].dims[-3 - layout.axis]
    most = min(settings.most, candidates) if isinstance(candidates, int) else settings.most
    objectness = layout.settings.objectness
    heads.suppress(model, layout.axis == -2, objectness, settings.threshold, settings.iou, most)

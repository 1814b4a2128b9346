"""Rewrites that keep a graph's precision, for what a runtime misses by itself."""

import logging
from collections.abc import Mapping

import onnx_ir as ir

from planforge.backends.protocol import Refused
from planforge.graph import cleanup, files, opset
from planforge.rewrites.activations import gelu
from planforge.rewrites.attention import fused_attention, lean_masks, one_token
from planforge.rewrites.convolution import lean_convs, patch_matmul
from planforge.rewrites.shapes import fold_invariants

KNOBS = (
    "static_shapes",
    "fold_invariants",
    "lean_masks",
    "patch_matmul",
    "lean_convs",
    "one_token",
    "gelu_approximation",
    "fused_attention",
    "fused_gelu",
    "transformer_fusions",
)


def wanted(knobs: Mapping[str, str]) -> set[str]:
    return {name for name in KNOBS if knobs.get(name, "off") != "off"}


def apply(
    model: ir.Model, knobs: Mapping[str, str], fixed_dims: Mapping[str, int], max_opset: int
) -> ir.Model:
    on = wanted(knobs)
    if "static_shapes" in on:
        _fix_dims(model, fixed_dims)
    for name, rewrite in (
        ("fold_invariants", fold_invariants.fold),
        ("lean_masks", lean_masks.simplify),
        ("patch_matmul", patch_matmul.multiply),
        ("lean_convs", lean_convs.simplify),
        ("one_token", one_token.narrow),
        ("gelu_approximation", gelu.approximate),
    ):
        if name in on:
            cleanup.infer_types(model)
            rewrite(model)
    if "fused_attention" in on:
        model = opset.convert(model, 17, max_opset)
        fused_attention.fuse(model, packed=knobs["fused_attention"] == "packed")
    if "fused_gelu" in on:
        gelu.fuse(model)
    return _transformer_fusions(model) if "transformer_fusions" in on else model


def _fix_dims(model: ir.Model, sizes: Mapping[str, int]) -> None:
    """Only dimensions that every profile fixes, so the engine takes all that it took before."""
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(
                [d if isinstance(d, int) else sizes.get(str(d.value), d) for d in value.shape]
            )
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = value.shape if value.is_graph_output() else None
    cleanup.infer_types(model)
    cleanup.fold_constants(model)


def _transformer_fusions(model: ir.Model) -> ir.Model:
    from onnxruntime.transformers import fusion_options, optimizer

    if files.is_large(model):
        raise Refused("ONNX Runtime's transformer fusions cannot take a model this large.")
    options = fusion_options.FusionOptions("bert")
    # These two change the inputs' types, and assume that masks have no holes.
    options.enable_embed_layer_norm = False
    options.use_raw_attention_mask(True)
    logging.disable(logging.WARNING)
    try:
        proto = ir.to_proto(ir.external_data.load_to_model(model))
        fused = optimizer.optimize_by_fusion(proto, "bert", optimization_options=options)
        fused.topological_sort()
    except Exception as error:  # it asserts its way through graphs that it does not know
        raise Refused(f"ONNX Runtime's transformer fusions failed: {error!r}") from None
    finally:
        logging.disable(logging.NOTSET)
    result: ir.Model = ir.from_proto(fused.model)
    if [value.type for value in result.graph.inputs] != [
        value.type for value in model.graph.inputs
    ]:
        raise Refused("ONNX Runtime's transformer fusions changed the model's inputs.")
    result.opset_imports["com.microsoft"] = 1
    cleanup.name_nodes(result)
    return result

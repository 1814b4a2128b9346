"""Turning a model as it was saved into the clean FP32 graph that every target starts from."""

import logging

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from planforge.graph import declared_shapes, interface, queries
from planforge.graph.edit import Editor

logging.getLogger("onnx_ir").setLevel(logging.ERROR)
logging.getLogger("onnxscript").setLevel(logging.ERROR)

_FOLD_LIMIT = 1 << 25  # elements: enough to transpose a weight, too few to copy an embedding table


def normalize(model: ir.Model) -> None:
    """Changes no arithmetic: names everything, and makes constants initializers."""
    model.ir_version = max(model.ir_version, 8)  # earlier versions list weights as inputs
    separate_outputs(model)
    for step in (
        common.RemoveInitializersFromInputsPass(),
        common.InlinePass(),
        common.TopologicalSortPass(),
        common.RemoveUnusedNodesPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.OutputFixPass(),
        common.NameFixPass(),
        common.ClearMetadataAndDocStringPass(),  # exporters leave stack traces and paths there
    ):
        step(model)
    signature = interface.signature(model)
    for value, spec in zip(model.graph.inputs, signature.inputs, strict=True):
        value.shape = ir.Shape(spec.dims)
    for value, spec in zip(model.graph.outputs, signature.outputs, strict=True):
        if value.shape is not None:  # a size that is left blank is for inference to fill
            dims = enumerate(spec.dims)
            value.shape = ir.Shape([None if value.shape.is_unknown_dim(i) else d for i, d in dims])
    declared_shapes.blank_unknown(model)
    infer_types(model)


def separate_outputs(model: ir.Model) -> dict[str, str]:
    """An input that is an output too keeps its name, as no engine's tensor can be both.

    Returns each new output's name -> the input's.
    """
    editor, graph, copies = Editor(model), model.graph, dict[str, str]()
    for index, value in enumerate(graph.outputs):
        if value.is_graph_input() and value.const_value is None:
            copy = editor.node(f"{value.name}_copy", "Identity", [value], value.dtype, value.shape)
            graph.append(copy)
            result = graph.outputs[index] = copy.outputs[0]
            result.name = editor.fresh(f"{value.name}_out")
            copies[result.name] = queries.name_of(value)
    return copies


@np.errstate(all="ignore")  # a model may compute log(0), and then select it away
def fold_constants(model: ir.Model) -> None:
    """Also folds batch normalization into convolutions."""
    from onnxscript import optimizer, rewriter
    from onnxscript.rewriter.rules import common as rules

    # Not the whole optimizer: its rules take `x + 1e-12` for a no-op, and so delete epsilons.
    exact = [
        rules.fuse_batchnorm_into_conv_rule,
        rules.fuse_batchnorm_into_conv_transpose_rule,
        rules.fuse_batchnorm_into_gemm_rule,
    ]
    for _ in range(2):
        optimizer.fold_constants(
            model,
            onnx_shape_inference=True,
            input_size_limit=_FOLD_LIMIT,
            output_size_limit=_FOLD_LIMIT,
            should_fold=_may_fold,
        )
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        rewriter.RewritePass(exact)(model)
        common.RemoveUnusedNodesPass()(model)
    for step in (
        common.IdentityEliminationPass(),
        common.DeduplicateInitializersPass(size_limit=8),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    ):
        step(model)
    infer_types(model)


def _may_fold(node: ir.Node) -> bool | None:
    # Folding would undo quantization-aware training. None leaves the choice to the optimizer.
    is_kept = queries.op(node) in ("QuantizeLinear", "DequantizeLinear", "")
    return False if is_kept or queries.is_noise_lookup(node) else None


def name_nodes(model: ir.Model) -> None:
    """Unique across subgraphs too, as nodes are pinned and reported by name."""
    editor, seen = Editor(model), set()
    for node in model.graph.all_nodes():
        if not node.name or node.name in seen:
            node.name = editor.fresh(node.name or node.op_type)
        seen.add(node.name)


def infer_types(model: ir.Model) -> None:
    name_nodes(model)
    declared_shapes.infer(model)
    foreign = (node for node in model.graph.all_nodes() if not queries.op(node))
    untyped = [value for node in foreign for value in node.outputs if value.type is None]
    for value in untyped:
        if dtype := _type_by_use(value, queries.opset(model), depth=8):
            value.dtype = dtype
    if untyped:
        declared_shapes.infer(model)


def _type_by_use(value: ir.Value, opset: int, depth: int) -> ir.DataType | None:
    """Inference stops at an op of another domain, but a reader may tie its result to a type."""
    if value.dtype is not None or not depth:
        return value.dtype
    for node, index in value.uses():
        if not queries.op(node):
            continue
        schema = onnx.defs.get_schema(node.op_type, opset)
        kind = schema.inputs[min(index, len(schema.inputs) - 1)].type_str
        sides = ((node.inputs, schema.inputs, 0), (node.outputs, schema.outputs, depth - 1))
        for values, formals, further in sides:
            for other, formal in zip(values, formals, strict=False):
                if (
                    other
                    and formal.type_str == kind
                    and (found := _type_by_use(other, opset, further))
                ):
                    return found
    return None

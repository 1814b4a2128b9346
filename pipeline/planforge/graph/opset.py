"""Moving a graph to the opset that a backend or a precision needs."""

import contextlib
from collections.abc import Iterator

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from planforge.backends.protocol import Refused
from planforge.graph import cleanup, files, queries
from planforge.graph.downgrade import downgrade, slice_shapes
from planforge.graph.edit import Editor

_ASIDE = "planforge.aside"
_SMALL = 1024  # elements; the converter reads constants such as axes, but never weights
_CONVERTER_ERRORS = (
    RuntimeError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)


def convert(model: ir.Model, lowest: int, highest: int) -> ir.Model:
    """The model with an opset in the range. The one that was passed in must not be used again."""
    if highest <= 17:
        slice_shapes(model)
    current = queries.opset(model)
    target = min(max(current, lowest), highest)
    if target == current:
        return model
    if target < current:
        downgrade(model, target)
        return model
    plugins = [node for node in model.graph.all_nodes() if not node.domain and not queries.op(node)]
    for node in plugins:  # the converter would look for their schemas
        node.domain, model.opset_imports[_ASIDE] = _ASIDE, 1
    with _without_weights(model) as weights:
        proto = ir.to_proto(model)
    try:
        if current < 9 and any(queries.op(node) == "Scan" for node in model.graph.all_nodes()):
            raise onnx.version_converter.ConvertError("its Scan would lose the batch axis.")
        converted = ir.from_proto(onnx.version_converter.convert_version(proto, target))
    except _CONVERTER_ERRORS as error:
        raise Refused(
            f"the model cannot be converted from opset {current} to {target}: {error}\n"
            f"Export it with opset {target}."
        ) from None
    for folder in {t.base_dir for t in files.weights(model) if isinstance(t, ir.ExternalTensor)}:
        ir.external_data.set_base_dir(converted.graph, folder)  # a protobuf does not hold it
    converted.opset_imports.pop(_ASIDE, None)
    converted.ir_version = max(converted.ir_version, 8 if target < 19 else 10)
    for node in converted.graph.all_nodes():
        node.domain = "" if node.domain == _ASIDE else node.domain
    for value in converted.graph.inputs:
        if value.name in weights:
            value.const_value = weights[value.name]
            converted.graph.register_initializer(value)
    common.RemoveInitializersFromInputsPass()(converted)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(converted)
    common.NameFixPass()(converted)
    cleanup.infer_types(converted)
    _unwrap_softmax(converted)
    return converted


def _unwrap_softmax(model: ir.Model) -> None:
    """Where it could not tell the rank, the converter flattens around a softmax.

    Over the last axis that changes nothing, but it keeps attention from being fused.
    """
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        flatten = (
            queries.present_inputs(node)[0].producer() if queries.op(node) == "Softmax" else None
        )
        reshape = queries.sole_consumer(node.outputs[0])
        if not (
            flatten and reshape and (flatten.op_type, reshape.op_type) == ("Flatten", "Reshape")
        ):
            continue
        source, target = (
            queries.present_inputs(flatten)[0],
            queries.present_inputs(reshape)[1].producer(),
        )
        restores = target is not None and target.op_type == "Shape" and target.inputs[0] is source
        last = (-1, len(source.shape) - 1) if source.shape is not None else (-1,)
        on_rows = node.attributes.get_int("axis", -1) in (1, -1)
        if restores and on_rows and flatten.attributes.get_int("axis", 1) in last:
            node.replace_input_with(0, source)
            node.attributes["axis"] = ir.AttrInt64("axis", -1)
            editor.supersede(reshape.outputs[0], node.outputs[0])
    editor.finish()


@contextlib.contextmanager
def _without_weights(model: ir.Model) -> Iterator[dict[str, ir.TensorProtocol]]:
    """Shows the weights as inputs, which keeps the protobuf small."""
    graph = model.graph
    large = [
        v for v in graph.initializers.values() if v.const_value and v.const_value.size > _SMALL
    ]
    for value in large:
        graph.initializers.pop(queries.name_of(value))
        graph.inputs.append(value)
    try:
        yield {queries.name_of(v): v.const_value for v in large if v.const_value}
    finally:
        for value in large:
            graph.inputs.remove(value)
            graph.register_initializer(value)

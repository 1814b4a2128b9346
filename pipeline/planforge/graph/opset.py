"""Moving a graph to the opset that a backend or a precision needs."""

import contextlib
from collections.abc import Iterator

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from planforge.errors import PlanforgeError
from planforge.graph import cleanup, walk

_SMALL = 1024  # elements; the converter reads constants such as axes, but never weights


def convert(model: ir.Model, lowest: int, highest: int) -> ir.Model:
    """`model`, or a converted copy if its opset lies outside the range."""
    current = walk.opset(model)
    target = min(max(current, lowest), highest)
    if target == current:
        return model
    with _without_weights(model) as weights:
        proto = ir.to_proto(model)
    try:
        converted = ir.from_proto(onnx.version_converter.convert_version(proto, target))
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise PlanforgeError(
            f"the model cannot be converted from opset {current} to {target}: {error}\n"
            f"Export it with opset {target}."
        ) from None
    for value in converted.graph.inputs:
        if value.name in weights:
            value.const_value = weights[value.name]
            converted.graph.register_initializer(value)
    common.RemoveInitializersFromInputsPass()(converted)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(converted)
    common.NameFixPass()(converted)
    cleanup.infer_types(converted)
    return converted


@contextlib.contextmanager
def _without_weights(model: ir.Model) -> Iterator[dict[str, ir.TensorProtocol]]:
    """Shows the weights as inputs, which keeps the protobuf small."""
    graph = model.graph
    large = [
        v for v in graph.initializers.values() if v.const_value and v.const_value.size > _SMALL
    ]
    for value in large:
        graph.initializers.pop(walk.name_of(value))
        graph.inputs.append(value)
    try:
        yield {walk.name_of(v): v.const_value for v in large if v.const_value}
    finally:
        for value in large:
            graph.inputs.remove(value)
            graph.register_initializer(value)

"""What TensorRT's ONNX parser makes of a graph."""

import re
from pathlib import Path
from typing import Any

from planforge.backends.protocol import ONNX_FILE, BuildRequest, NodeRefused, Refused
from planforge.backends.tensorrt import compat
from planforge.backends.tensorrt.library import Library
from planforge.shapes.signature import Signature


def parse(library: Library, builder: Any, request: BuildRequest) -> tuple[Any, Any]:
    """Not Polygraphy's loader, which reduces every parser error to one fixed sentence."""
    library.errors.clear()
    library.load_plugins(request.engine.plugins)
    network = compat.create_network(library.trt, builder)
    parser = library.trt.OnnxParser(network, library.logger)
    if parser.parse_from_file(str(Path(request.graph) / ONNX_FILE)):
        _let_attention_decompose(library.trt, network)
        _check_shape_tensors(network, request.engine.signature)
        return network, parser
    if lines := complaints(parser, request.node_names):
        message = "\n".join(["TensorRT's parser refused the graph.", *lines])
        errors = _errors(parser, request.node_names)
        raise NodeRefused(message, *next((one for one in errors if one[0]), errors[0]))
    raise library.refusal("could not read the graph")


def with_its_node(refusal: Refused, node_names: tuple[str, ...]) -> Refused:
    """Some nodes parse, and fail when the compiler infers their types. Only its text names them."""
    text = re.sub(r"\{ForeignNode\[.*?\]\}", "", str(refusal))  # the ends of the whole region
    if why := re.search(r"Could not infer output types|Error during shape inference", text):
        for name in sorted(filter(None, node_names), key=len, reverse=True):
            if re.search(rf"(?<![\w/.]){re.escape(name)}(?![^\W_])", text[why.end() :]):
                return NodeRefused(str(refusal), name, "", f"{why[0]}.")
    return refusal


def complaints(parser: Any, node_names: tuple[str, ...] = ()) -> list[str]:
    """A parser, and a parser's refitter, keep their errors until they are asked."""
    lines = []
    for node, op, why in _errors(parser, node_names):
        lines.append(f"node {node!r}{f' ({op})' if op else ''}: {why}" if node else why)
    return list(dict.fromkeys(lines))


def _errors(parser: Any, node_names: tuple[str, ...]) -> list[tuple[str, str, str]]:
    errors = map(parser.get_error, range(parser.num_errors))
    return [(*compat.failed_node(error, node_names), _reason(error.desc())) for error in errors]


def _reason(description: str) -> str:
    # For an op that it lacks, the parser quotes the assertion that always fails.
    return "TensorRT does not have this op." if description == "false" else description.strip()


def _check_shape_tensors(network: Any, signature: Signature) -> None:
    """Such an input would be built for its shape in place of its values, and read from the GPU."""
    ordinary = {spec.name for spec in signature.inputs if not spec.is_shape_tensor}
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.name in ordinary and tensor.is_shape_tensor:
            raise Refused(
                f"TensorRT takes input {tensor.name!r} for a shape tensor, as its values decide a "
                "shape. Export it as a vector of integers with a fixed length, or as a constant."
            )


def _let_attention_decompose(trt: Any, network: Any) -> None:
    """Otherwise the build fails wherever no fused kernel fits, as in FP32."""
    if compat.has_attention(trt):
        for layer in network:
            if layer.type == trt.LayerType.ATTENTION_INPUT:
                layer.__class__ = trt.IAttentionInputLayer  # how the bindings downcast
                layer.attention.decomposable = True

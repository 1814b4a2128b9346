"""One node, computed without a runtime."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from planforge.backends.protocol import Refused
from planforge.io.frames import Array


def evaluate(node: ir.Node, feed: Mapping[str, Array | None], opset: int) -> Array:
    """Its first output, of the type that the graph declares."""
    result = node.outputs[0]
    assert result.dtype is not None
    graph = onnx.GraphProto(node=[ir.to_proto(node)], output=[{"name": result.name}])
    try:
        with np.errstate(all="ignore"):
            [found] = ReferenceEvaluator(graph, opsets={"": opset}).run(None, dict(feed))
    except Exception as error:  # it passes on whatever NumPy raises
        raise Refused(f"node {node.name!r} cannot be worked out: {error!r}") from None
    return np.asarray(found, result.dtype.numpy(), order="C")

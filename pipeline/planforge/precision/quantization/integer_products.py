"""A quantized product and its bias, as one kernel of ONNX Runtime's CPU provider.

Left to itself, it adds the bias in another pass. It also leaves a product in FP32 if it has made
a Gemm of it and a sum, or if it has looked in vain for a quantizer that alone reads the result.
"""

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.io.frames import Array
from planforge.precision.quantization.sites import after_activation


def fuse(model: ir.Model) -> None:
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if queries.op(node) in ("MatMul", "Gemm") and node.outputs[0].dtype != ir.DataType.FLOAT16:
            _fuse(editor, node)
    editor.finish()


def _fuse(editor: Editor, product: ir.Node) -> None:
    get = product.attributes
    left, right = map(_dequantized, product.inputs, (ir.DataType.UINT8, ir.DataType.INT8))
    if left is None or right is None or not queries.scalar(left.inputs[1]):
        return
    weights, is_turned = queries.constant(right.inputs[0]), get.get_int("transB", 0)
    by_column = right.attributes.get_int("axis", 1) % 2 != is_turned
    is_plain = (
        not get.get_int("transA") and get.get_float("alpha", 1) == get.get_float("beta", 1) == 1
    )
    if weights is None or weights.ndim != 2 or not (by_column and is_plain):
        return
    last, bias, columns = product, queries.input_at(product, 2), weights.shape[1 - is_turned]
    if _is_bias(queries.constant(term := _addend(product)), columns):
        last, bias = queries.consumers(product.outputs[0])[0], term
    elif not _would_stay_in_floats(product):
        return
    elif bias is not None:
        if (values := _in_floats(bias)) is None or not _is_bias(values, columns):
            return
        bias = editor.constant(f"{product.name}/bias", values)
    operands = [v for pair in zip(left.inputs, right.inputs, strict=True) for v in pair]
    if is_turned:
        operands[1] = editor.constant(f"{product.name}/steps", np.ascontiguousarray(weights.T))
    fused = editor.before(last, "MatMulIntegerToFloat", *operands, bias, domain="com.microsoft")
    editor.supersede(last.outputs[0], fused)


def _would_stay_in_floats(product: ir.Node) -> bool:
    result = product.outputs[0]
    if queries.op(queries.sole_consumer(after_activation(result))) == "QuantizeLinear":
        return False
    if any(queries.op(n) in ("Clip", "QuantizeLinear", "Relu") for n in queries.consumers(result)):
        return True
    return _addend(product) is not None and len(result.shape or ()) == 2  # these fit a Gemm


def _addend(product: ir.Node) -> ir.Value | None:
    """What is added to a MatMul's result, if nothing else reads that."""
    added = queries.sole_consumer(product.outputs[0])
    if product.op_type != "MatMul" or added is None or queries.op(added) != "Add":
        return None
    return added.inputs[added.inputs[0] is product.outputs[0]]


def _is_bias(values: Array | None, columns: int) -> bool:
    return values is not None and values.dtype == "float32" and values.shape == (columns,)


def _in_floats(bias: ir.Value) -> Array | None:
    if (stored := _dequantized(bias, ir.DataType.INT32)) is None:
        return queries.constant(bias)
    steps, scale, zero = map(queries.constant, stored.inputs)
    if steps is None or scale is None or zero is None:
        return None
    return np.asarray((steps - zero) * scale, scale.dtype)


def _dequantized(value: ir.Value | None, stored: ir.DataType) -> ir.Node | None:
    node = value.producer() if value is not None else None
    if (
        node is None
        or queries.op(node) != "DequantizeLinear"
        or node.attributes.get_int("block_size")
    ):
        return None
    zero = queries.input_at(node, 2)
    return node if zero is not None and zero.dtype == stored else None

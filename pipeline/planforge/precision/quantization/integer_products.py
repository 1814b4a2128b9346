"""A quantized product and its bias, as one kernel of ONNX Runtime's CPU provider.

Left to itself, it adds the bias in another pass. At fixed shapes it first makes the two a Gemm,
which then runs in FP32.
"""

import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor


def fuse_biases(model: ir.Model) -> None:
    editor = Editor(model)
    for product in [node for node in model.graph.all_nodes() if queries.op(node) == "MatMul"]:
        added = queries.sole_consumer(product.outputs[0])
        left, right = map(_dequantized, product.inputs, (ir.DataType.UINT8, ir.DataType.INT8))
        if added is None or queries.op(added) != "Add" or left is None or right is None:
            continue
        bias = added.inputs[added.inputs[0] is product.outputs[0]]
        weights, values = queries.constant(right.inputs[0]), queries.constant(bias)
        if weights is None or values is None or values.dtype != "float32":
            continue
        by_column = weights.ndim == 2 and right.attributes.get_int("axis", 1) in (1, -1)
        if by_column and values.shape == weights.shape[1:] and queries.scalar(left.inputs[1]):
            operands = [v for pair in zip(left.inputs, right.inputs, strict=True) for v in pair]
            fused = editor.before(
                added, "MatMulIntegerToFloat", *operands, bias, domain="com.microsoft"
            )
            editor.supersede(added.outputs[0], fused)
    editor.finish()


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

"""A graph's inputs and outputs, and the traits that decide which knobs can matter."""

import onnx_ir as ir

from planforge.errors import PlanforgeError
from planforge.graph import patch_embeddings, queries
from planforge.shapes.signature import Signature, TensorSpec

# For each op, the inputs whose values set the shape of its result.
_SHAPE_ARGUMENTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
_TRAITS = {
    "conv": {"Conv", "ConvTranspose"},
    "layer_norm": {"LayerNormalization", "SkipLayerNormalization"},
    "attention": {"Attention", "MultiHeadAttention", "GroupQueryAttention"},
    "quantized": {"DequantizeLinear"},
    "control_flow": queries.CONTROL_FLOW,
    "data_dependent_shapes": {"NonZero", "NonMaxSuppression", "Unique", "Compress"},
}
_DTYPES = "BOOL INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 FLOAT16 FLOAT DOUBLE".split()


def real_inputs(model: ir.Model) -> list[ir.Value]:
    """Old exporters list the weights as inputs too."""
    return [value for value in model.graph.inputs if value.name not in model.graph.initializers]


def signature(model: ir.Model) -> Signature:
    shaping = {value for value in _shaping_inputs(model) if _can_be_shape_tensor(value)}
    inputs = tuple(_spec(value, value in shaping) for value in real_inputs(model))
    for spec in inputs:
        if spec.shape is None:
            raise PlanforgeError(
                f"input {spec.name!r} has no declared rank. Export the model with input shapes."
            )
    return Signature(inputs, tuple(_spec(value, False) for value in model.graph.outputs))


def _spec(value: ir.Value, is_shape_tensor: bool) -> TensorSpec:
    name, dtype = queries.name_of(value), value.dtype
    if not isinstance(value.type, ir.TensorType) or dtype is None or dtype.name not in _DTYPES:
        raise PlanforgeError(
            f"{name!r} has type {value.type}, but an engine's inputs and outputs must be tensors "
            "of numbers or booleans. Export the model without it, or cast it inside the graph."
        )
    shape = None
    if value.shape is not None:
        shape = tuple(_dim(name, axis, dim) for axis, dim in enumerate(value.shape))
    return TensorSpec(name, dtype.numpy().name, shape, is_shape_tensor)


def _dim(tensor: str, axis: int, dim: int | ir.SymbolicDim) -> int | str:
    if isinstance(dim, int):
        return dim if dim >= 0 else f"{tensor}_dim{axis}"
    return dim.value if dim.value and dim.value != "?" else f"{tensor}_dim{axis}"


def _can_be_shape_tensor(value: ir.Value) -> bool:
    integer = value.dtype in (ir.DataType.INT32, ir.DataType.INT64)
    return integer and value.shape is not None and len(value.shape) <= 1 and value.shape.is_static()


def _shaping_inputs(model: ir.Model) -> set[ir.Value]:
    """The inputs whose values reach an argument that sets a shape."""
    pending = [
        queries.input_at(node, index)
        for node in model.graph.all_nodes()
        for index in _SHAPE_ARGUMENTS.get(queries.op(node), ())
    ]
    reached = set()
    while pending:
        value = pending.pop()
        if value is not None and value not in reached:
            reached.add(value)
            producer = value.producer()
            if producer is not None and queries.op(producer) not in queries.SHAPE_READERS:
                pending.extend(producer.inputs)
    return reached.intersection(real_inputs(model))


def _is_pointwise_conv(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    weights = queries.input_at(node, 1) if node and queries.op(node) == "Conv" else None
    return bool(weights and weights.shape and set(weights.shape[2:]) == {1})


def traits(model: ir.Model) -> tuple[str, ...]:
    nodes = list(model.graph.all_nodes())
    embeddings = {embedding.conv for embedding in patch_embeddings.find(model)}
    ops = {node.op_type for node in nodes if node not in embeddings}
    found = {trait for trait, members in _TRAITS.items() if ops & members}
    for value in _shaping_inputs(model):
        found.add("shape_tensor_inputs" if _can_be_shape_tensor(value) else "data_dependent_shapes")
    for node in nodes:
        if queries.is_plugin(node):
            found.add("plugins")
        if queries.is_noise_lookup(node):
            found.add("random")
        second = queries.input_at(node, 1)
        if queries.op(node) == "Conv" and second and second.shape and len(second.shape) == 3:
            found.add("conv1d")
        if queries.op(node) == "Add" and all(map(_is_pointwise_conv, node.inputs)):
            found.add("shortcut_conv")
        if queries.op(node) == "Sub" and second and queries.op(second.producer()) == "ReduceMean":
            found.add("layer_norm")
        if queries.op(node) == "Softmax" and _feeds_matmul(node.outputs[0], steps=4):
            found.add("attention")
    return tuple(sorted(found))


def _feeds_matmul(value: ir.Value, steps: int) -> bool:
    return steps > 0 and any(
        queries.op(node) == "MatMul" or _feeds_matmul(node.outputs[0], steps - 1)
        for node in value.consumers()
    )

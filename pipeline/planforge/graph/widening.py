"""A model that is stored in FP16, as the FP32 graph that every precision starts from."""

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def applies(model: ir.Model) -> bool:
    """An op of another domain may have no FP32 kernel, and would never be lowered again."""
    nodes = list(model.graph.all_nodes())
    computing = (node for node in nodes if node.op_type != "Cast")
    has_half = any(value.dtype == _HALF for node in computing for value in node.outputs)
    return has_half and all(queries.op(node) not in ("", "BitCast") for node in nodes)


def widen(model: ir.Model) -> None:
    """The model's inputs and outputs keep their types."""
    editor, main = Editor(model), model.graph
    inputs, outputs = (
        [v for v in side if v.dtype == _HALF] for side in (main.inputs, main.outputs)
    )
    for graph in model.graphs():
        results = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            if value.dtype == _HALF and value not in inputs:
                value.type = _wide_type(value.type)
                if value.const_value is not None:
                    value.const_value = _wide_tensor(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if name in _TYPE_ATTRIBUTES and attribute.value == _HALF:
                    node.attributes[name] = ir.AttrInt64(name, int(_FLOAT))
                elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
                    node.attributes[name] = ir.AttrTensor(name, _wide_tensor(attribute.value))
    for value in inputs:
        cast = editor.node(
            f"{value.name}/widen", "Cast", [None], _FLOAT, value.shape, to=int(_FLOAT)
        )
        for reader, index in list(value.uses()):
            reader.replace_input_with(index, cast.outputs[0])
        cast.replace_input_with(0, value)
        editor.after_definition(value, cast)
    for value in outputs:
        name = queries.name_of(value)
        cast = editor.node(f"{name}/narrow", "Cast", [value], _HALF, value.shape, to=int(_HALF))
        main.append(cast)
        main.outputs[main.outputs.index(value)] = cast.outputs[0]
        value.name, cast.outputs[0].name = editor.fresh(f"{name}/f32"), name


def _wide_type(kind: ir.TypeProtocol | None) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_wide_type(kind.elem_type))
    return ir.TensorType(_FLOAT)


def _wide_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)

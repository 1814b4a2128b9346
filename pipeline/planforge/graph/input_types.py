"""Narrower inputs, which cost less to send to the device."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from planforge.errors import ConfigError, choices
from planforge.graph import queries
from planforge.graph.edit import Editor

_FROM = {"float16": ir.DataType.FLOAT, "uint8": ir.DataType.FLOAT, "int32": ir.DataType.INT64}


def narrow(
    model: ir.Model, types: Mapping[str, str], gain: list[float], offset: list[float]
) -> None:
    """A uint8 input takes raw pixels, and the graph computes `pixel * gain + offset` itself."""
    editor, inputs = Editor(model), {queries.name_of(value): value for value in model.graph.inputs}
    for name, dtype in types.items():
        key, wide = f"model.input_types.{name}", _FROM[dtype]
        if name not in inputs:
            raise ConfigError(key, dtype, "the model has no such input.", choices(name, inputs))
        value = inputs[name]
        if value.dtype != wide or (dtype == "uint8" and len(value.shape or ()) != 4):
            wanted = "float32 images" if dtype == "uint8" else wide.numpy().name
            raise ConfigError(key, dtype, f"only {wanted} can become {dtype}.", "remove it.")
        uses = list(value.uses())
        value.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
        cast = editor.node(f"{name}/widen", "Cast", [value], wide, value.shape, to=int(wide))
        result = editor.after_definition(value, cast)
        for op_type, numbers in (("Mul", gain), ("Add", offset)) if dtype == "uint8" else ():
            assert value.shape is not None
            layout = (-1, 1, 1) if value.shape[1] in (1, 3) else (-1,)
            operand = editor.constant(
                f"{name}/normalize", np.array(numbers, np.float32).reshape(layout)
            )
            step = editor.node(f"{name}/normalize", op_type, [result, operand], wide, value.shape)
            result = editor.after_definition(result, step)
        for reader, index in uses:
            reader.replace_input_with(index, result)

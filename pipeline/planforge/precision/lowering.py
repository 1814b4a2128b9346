"""Writing FP16 or BF16 into a graph. The inputs and outputs of every subgraph keep their types."""

import functools
from collections.abc import Collection

import onnx
import onnx_ir as ir

from planforge.graph import walk
from planforge.graph.edit import Editor

_FLOAT = ir.DataType.FLOAT
_NEVER = walk.CONTROL_FLOW | {"", "Constant", "CastLike", "QuantizeLinear", "DequantizeLinear"}


def lower(model: ir.Model, dtype: ir.DataType, keep: Collection[ir.Node]) -> None:
    """Lowers every node that can be, except those in `keep`.

    Each lowered result is cast back to FP32 under its old name. Lowered readers bypass that cast,
    so it survives only where an FP32 reader needs it.
    """
    lowering = _Lowering(model, dtype)
    # Arithmetic on shapes stays exact: FP16 cannot count past 2048.
    for node in list(walk.data_nodes(model)):
        if node not in keep:
            lowering.lower(node)
    for node in model.graph.all_nodes():
        if walk.op(node) in walk.SHAPE_READERS and node.inputs[0] in lowering.born_low:
            node.replace_input_with(0, lowering.twin(walk.present_inputs(node)[0]))
    lowering.editor.finish()


@functools.cache
def _type_variables(op_type: str, opset: int, wanted: str) -> tuple[list[str], list[str]]:
    """For each formal input and output, its type variable if that admits `wanted`."""
    schema = onnx.defs.get_schema(op_type, opset)
    admitting = {c.type_param_str for c in schema.type_constraints if wanted in c.allowed_type_strs}
    inputs, outputs = (
        [formal.type_str if formal.type_str in admitting else "" for formal in formals]
        for formals in (schema.inputs, schema.outputs)
    )
    return inputs, outputs


class _Lowering:
    def __init__(self, model: ir.Model, dtype: ir.DataType) -> None:
        self.editor = Editor(model)
        self.born_low: set[ir.Value] = set()
        self._dtype = dtype
        self._opset = walk.opset(model)
        self._twins: dict[ir.Value, ir.Value] = {}

    def twin(self, value: ir.Value) -> ir.Value:
        if value not in self._twins:
            name, dtype = f"{value.name}/{self._dtype.short_name()}", self._dtype
            if (array := walk.constant(value)) is not None:
                self._twins[value] = self.editor.constant(name, array.astype(dtype.numpy()))
            else:
                cast = self.editor.node(name, "Cast", [value], dtype, value.shape, to=int(dtype))
                self._twins[value] = self.editor.after_definition(value, cast)
        return self._twins[value]

    def lower(self, node: ir.Node) -> None:
        inputs, outputs = self._float_positions(node)
        if not outputs or not self._is_worthwhile(node, [node.inputs[index] for index in inputs]):
            return
        for index in inputs:
            value = node.inputs[index]
            assert value is not None
            node.replace_input_with(index, self.twin(value))
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", int(self._dtype))
        for index in outputs:
            self._restore(node, node.outputs[index])

    def _float_positions(self, node: ir.Node) -> tuple[list[int], list[int]]:
        if walk.op(node) in _NEVER or any(v.dtype is None for v in walk.present_inputs(node)):
            return [], []
        wanted = f"tensor({self._dtype.name.lower()})"
        formal_in, formal_out = _type_variables(node.op_type, self._opset, wanted)

        def variables(values: Collection[ir.Value | None], formals: list[str]) -> dict[int, str]:
            found = {
                index: formals[min(index, len(formals) - 1)]
                for index, value in enumerate(values)
                if value is not None and value.type == ir.TensorType(_FLOAT)
            }
            return {index: variable for index, variable in found.items() if variable}

        inputs, outputs = variables(node.inputs, formal_in), variables(node.outputs, formal_out)
        if node.op_type != "Cast":  # other ops that take their type from an attribute are left
            outputs = {
                i: variable for i, variable in outputs.items() if variable in inputs.values()
            }
        return list(inputs), list(outputs)

    def _is_worthwhile(self, node: ir.Node, inputs: list[ir.Value | None]) -> bool:
        """Moving FP32 data gains nothing from a cast, and would round it for no reason."""
        if node.op_type not in walk.MOVEMENT:
            return True
        stored = all(value is not None and value.const_value is not None for value in inputs)
        return stored or any(value in self.born_low for value in inputs)

    def _restore(self, node: ir.Node, low: ir.Value) -> None:
        name = walk.name_of(low)
        cast = self.editor.node(f"{name}/f32", "Cast", [None], _FLOAT, low.shape, to=int(_FLOAT))
        node.append(cast)
        restored = cast.outputs[0]
        self.editor.supersede(low, restored)
        cast.replace_input_with(0, low)
        low.name = self.editor.fresh(f"{name}/{self._dtype.short_name()}")
        low.type = ir.TensorType(self._dtype)
        self._twins[restored] = low
        self.born_low.add(restored)

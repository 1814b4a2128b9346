"""Writing FP16 or BF16 into a graph. The inputs and outputs of every subgraph keep their types."""

import functools
from collections.abc import Collection

import onnx
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor

_FLOAT = ir.DataType.FLOAT
_NEVER = queries.CONTROL_FLOW | {"", "Constant", "CastLike", "QuantizeLinear", "DequantizeLinear"}


def lower(model: ir.Model, dtype: ir.DataType, keep: Collection[ir.Node], simulate: bool) -> None:
    """Lowers every node that can be, except those in `keep`.

    Each lowered result is cast back to FP32 under its old name. Lowered readers bypass that cast,
    so it survives only where an FP32 reader needs it.

    To `simulate`, the same nodes compute in FP32 on rounded inputs, and round their results. A real
    FP16 graph would not do: ONNX Runtime's CPU provider skips the rounding between its nodes.
    """
    lowering = (_Simulation if simulate else _Lowering)(model, dtype)
    # Arithmetic on shapes stays exact: FP16 cannot count past 2048.
    for node in list(queries.data_nodes(model)):
        if node not in keep:
            lowering.lower(node)
    for node in model.graph.all_nodes():
        if queries.op(node) in queries.SHAPE_READERS and node.inputs[0] in lowering.born_low:
            node.replace_input_with(0, lowering.twin(queries.present_inputs(node)[0]))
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
        self._opset = queries.opset(model)
        self._twins: dict[ir.Value, ir.Value] = {}

    def twin(self, value: ir.Value) -> ir.Value:
        if value not in self._twins:
            name, dtype = f"{value.name}/{self._dtype.short_name()}", self._dtype
            if (array := queries.constant(value)) is not None:
                self._twins[value] = self.editor.constant(name, array.astype(dtype.numpy()))
            elif (restored := self._dequantized_low(value)) is not None:
                self._twins[value] = restored
            else:
                cast = self.editor.node(name, "Cast", [value], dtype, value.shape, to=int(dtype))
                self._twins[value] = self.editor.after_definition(value, cast)
        return self._twins[value]

    def _dequantized_low(self, value: ir.Value) -> ir.Value | None:
        """The Q/DQ pair behind `value`, made anew in the low type. A cast would stop its fusion."""
        node = value.producer()
        scale = (
            queries.constant(node.inputs[1])
            if node and queries.op(node) == "DequantizeLinear"
            else None
        )
        if node is None or scale is None or not scale.astype(self._dtype.numpy()).all():
            return None
        steps, low_scale, *zero = queries.present_inputs(node)
        low_scale = self.twin(low_scale)
        if (first := steps.producer()) and queries.op(first) == "QuantizeLinear":
            source, first_scale, *first_zero = queries.present_inputs(first)
            steps = self._copy(
                first, [self.twin(source), self.twin(first_scale), *first_zero], steps.dtype
            )
        return self._copy(node, [steps, low_scale, *zero], self._dtype)

    def _copy(self, node: ir.Node, inputs: list[ir.Value], dtype: ir.DataType | None) -> ir.Value:
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        if node.op_type == "DequantizeLinear":
            attributes.pop("output_dtype", None)
        shape = node.outputs[0].shape
        copy = self.editor.node(
            f"{node.name}/low", node.op_type, inputs, dtype, shape, **attributes
        )
        node.append(copy)
        return copy.outputs[0]

    def lower(self, node: ir.Node) -> None:
        inputs, outputs = self._float_positions(node)
        if not outputs or not self._is_worthwhile(node, [node.inputs[index] for index in inputs]):
            return
        for index in inputs:
            value = node.inputs[index]
            assert value is not None
            node.replace_input_with(index, self.twin(value))
        for value in node.outputs:
            if not value.name:  # left out, but still of the node's type
                value.type = None
        for index in outputs:
            self._restore(node, node.outputs[index])

    def _float_positions(self, node: ir.Node) -> tuple[list[int], list[int]]:
        if queries.op(node) in _NEVER or any(v.dtype is None for v in queries.present_inputs(node)):
            return [], []
        wanted = f"tensor({self._dtype.name.lower()})"
        formal_in, formal_out = _type_variables(node.op_type, self._opset, wanted)

        def variables(values: Collection[ir.Value | None], formals: list[str]) -> dict[int, str]:
            found = {
                index: formals[min(index, len(formals) - 1)]
                for index, value in enumerate(values)
                if value is not None and queries.is_fp32(value)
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
        if node.op_type not in queries.MOVEMENT:
            return True
        stored = all(value is not None and value.const_value is not None for value in inputs)
        return stored or any(value in self.born_low for value in inputs)

    def _restore(self, node: ir.Node, low: ir.Value) -> None:
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", int(self._dtype))
        name = queries.name_of(low)
        cast = self.editor.node(f"{name}/f32", "Cast", [None], _FLOAT, low.shape, to=int(_FLOAT))
        node.append(cast)
        restored = cast.outputs[0]
        self.editor.supersede(low, restored)
        cast.replace_input_with(0, low)
        low.name = self.editor.fresh(f"{name}/{self._dtype.short_name()}")
        low.type = ir.TensorType(self._dtype)
        self._twins[restored] = low
        self.born_low.add(restored)


class _Simulation(_Lowering):
    def twin(self, value: ir.Value) -> ir.Value:
        if value not in self._twins:
            if (array := queries.constant(value)) is not None:
                rounded = array.astype(self._dtype.numpy()).astype(array.dtype)
                self._twins[value] = self.editor.constant(f"{value.name}/rounded", rounded)
            else:
                self._twins[value] = self._rounded(value)
        return self._twins[value]

    def _rounded(self, value: ir.Value) -> ir.Value:
        for dtype in (self._dtype, _FLOAT):
            cast = self.editor.node("round", "Cast", [value], dtype, value.shape, to=int(dtype))
            value = self.editor.after_definition(value, cast)
        return value

    def _restore(self, node: ir.Node, low: ir.Value) -> None:
        readers = set(low.consumers())
        rounded = self._rounded(low)
        [(cast, _)] = [use for use in low.uses() if use.node not in readers]
        self.editor.supersede(low, rounded)
        cast.replace_input_with(0, low)
        self._twins[rounded] = rounded
        self.born_low.add(rounded)

"""Lowering a graph's opset. ONNX's converter has few adapters in this direction."""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from planforge.backends.protocol import Refused
from planforge.graph import expansion, queries
from planforge.graph.edit import Editor

# An op's attribute, values of it, and the opset that brought them. Schemas do not list values.
_LATER_MODES = {
    "Pad": ("mode", ("wrap",), 19),
    "Resize": ("coordinate_transformation_mode", ("half_pixel_symmetric",), 19),
    "ScatterElements": ("reduction", ("max", "min"), 18),
    "ScatterND": ("reduction", ("max", "min"), 18),
}


def downgrade(model: ir.Model, target: int) -> None:
    source = queries.opset(model)

    def is_missing(op: str) -> bool:
        # GroupNormalization exists from 18 on, but with another meaning before 21.
        return not onnx.defs.has(op, target) or (op == "GroupNormalization" and target < 21)

    try:
        expansion.expand(model, is_missing)
    except expansion.Undefined as error:
        raise _refusal(error.node, target, "it has no definition in older ops") from None
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        node.version = None
        if queries.op(node) and onnx.defs.get_schema(node.op_type, source).since_version > target:
            _adapt(editor, node, source, target)
            _check_allowed(node, target)
    model.opset_imports[""] = target
    model.ir_version = min(model.ir_version, 8 if target < 19 else 10)
    common.RemoveUnusedNodesPass()(model)


def _refusal(node: ir.Node, target: int, why: str) -> Refused:
    return Refused(
        f"node {node.name!r} ({node.op_type}) cannot be written in opset {target}, the newest that "
        f"this runtime takes: {why}. Export the model with that opset, or use a newer runtime."
    )


def _adapt(editor: Editor, node: ir.Node, source: int, target: int) -> None:
    """Most new versions only add types, or attributes whose defaults keep the old behaviour."""
    new, old = (onnx.defs.get_schema(node.op_type, version) for version in (source, target))
    if node.op_type.startswith("Reduce") and "axes" in old.attributes:
        if (given := queries.input_at(node, 1)) is not None:
            if (axes := queries.constant(given)) is None:
                raise _refusal(node, target, "its axes are not constant")
            if axes.size:
                node.attributes["axes"] = ir.AttrInt64s("axes", axes.reshape(-1).tolist())
        if "axes" in node.attributes:
            node.attributes.pop("noop_with_empty_axes", None)
        node.resize_inputs(1)
    elif node.op_type == "Split" and "num_outputs" not in old.attributes:
        if node.attributes.pop("num_outputs", None):
            _name_the_sizes(editor, node)
    elif node.op_type == "DFT" and "axis" in old.attributes:
        given = queries.input_at(node, 2)
        axis, shape = (
            -2 if given is None else queries.scalar(given),
            queries.present_inputs(node)[0].shape,
        )
        if axis is None or not shape:
            raise _refusal(node, target, "its axis is not known")
        node.attributes["axis"] = ir.AttrInt64("axis", int(axis) % len(shape))
        node.resize_inputs(min(len(node.inputs), 2))
    elif node.op_type == "GridSample" and old.since_version < 20 <= new.since_version:
        if any(v.shape and len(v.shape) != 4 for v in queries.present_inputs(node)):
            raise _refusal(node, target, "its input is not a batch of 2D images")
        mode = node.attributes.get_string("mode", "linear")
        node.attributes["mode"] = ir.AttrString("mode", mode if mode == "nearest" else f"bi{mode}")
    for name in [name for name in node.attributes if name not in old.attributes]:
        value, default = node.attributes.pop(name).value, new.attributes[name].default_value
        usual = ir.serde.deserialize_attribute(default).value if default.name else None
        if value != usual and not (name == "dilations" and set(value) == {1}):
            raise _refusal(node, target, f"it sets {name}")
    if any(value is not None for value in node.inputs[old.max_input :]):
        raise _refusal(node, target, "it has an input that was added later")
    node.resize_inputs(min(len(node.inputs), old.max_input))


def _name_the_sizes(editor: Editor, split: ir.Node) -> None:
    """`num_outputs` lets the last part be smaller, which an older Split must be told."""
    source, axis = queries.present_inputs(split)[0], split.attributes.get_int("axis", 0)
    size, count = source.shape[axis] if source.shape else None, len(split.outputs)
    if isinstance(size, int) and not size % count:
        return

    def step(op_type: str, value: ir.Value, *numbers: int) -> ir.Value:
        operand = editor.constant(f"{split.name}/sizes", np.array(numbers))
        return editor.before(split, op_type, value, operand)

    whole = step("Gather", editor.before(split, "Shape", source), axis)
    part = step("Div", step("Add", whole, count - 1), count)
    last = editor.before(split, "Sub", whole, step("Mul", part, count - 1))
    split.resize_inputs(2)
    split.replace_input_with(1, editor.before(split, "Concat", *[part] * (count - 1), last, axis=0))


def _check_allowed(node: ir.Node, target: int) -> None:
    name, modes, since = _LATER_MODES.get(node.op_type, ("", (), 0))
    if target < since and (mode := node.attributes.get_string(name)) in modes:
        raise _refusal(node, target, f"it sets {name} to {mode}")
    is_floor_mod = node.op_type == "Mod" and not node.attributes.get_int("fmod", 0)
    if is_floor_mod and queries.is_float(node.outputs[0]):
        raise _refusal(node, target, "there floats need fmod=1")
    if target < 22 and node.op_type.endswith("Pool") and _drops_a_window(node):
        raise _refusal(node, target, "there ceil_mode keeps a window that holds only padding")
    schema = onnx.defs.get_schema(node.op_type, target)
    for values, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for index, value in enumerate(values):
            if value is None or value.type is None or not value.name:
                continue
            if (kind := _spelt(value.type)) not in formals[min(index, len(formals) - 1)].types:
                raise _refusal(node, target, f"there it cannot have a {kind}")


def _drops_a_window(pool: ir.Node) -> bool:
    if not pool.attributes.get_int("ceil_mode", 0):
        return False
    get, sizes = pool.attributes.get_ints, (queries.present_inputs(pool)[0].shape or ())[2:]
    ones, pads = [1] * len(sizes), get("pads", [0] * 2 * len(sizes))
    for axis, size in enumerate(sizes):
        if isinstance(size, int):
            reach = get("dilations", ones)[axis] * (get("kernel_shape", ones)[axis] - 1) + 1
            stride, end = get("strides", ones)[axis], pads[axis] + size
            if math.ceil((end + pads[len(sizes) + axis] - reach) / stride) * stride >= end:
                return True
    return False


def _spelt(kind: ir.TypeProtocol) -> str:
    """As schemas write it."""
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        wrapper = "seq" if isinstance(kind, ir.SequenceType) else "optional"
        return f"{wrapper}({_spelt(kind.elem_type)})"
    return f"tensor({str(kind.dtype).lower()})"


def slice_shapes(model: ir.Model) -> None:
    """Spells out `start` and `end` of Shape, which TensorRT 8.6 silently ignores."""
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if queries.op(node) == "Shape" and node.attributes:
            get, integer = node.attributes.get_int, ir.DataType.INT64
            ends = (get("start", 0), get("end", 2**31 - 1))
            bounds = [editor.constant(f"{node.name}/bound", np.array([end])) for end in ends]
            whole = editor.before(node, "Shape", node.inputs[0], dtype=integer)
            editor.supersede(node.outputs[0], editor.before(node, "Slice", whole, *bounds))
    editor.finish()

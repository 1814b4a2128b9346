import numpy as np
import onnx_ir as ir

from planforge.backends.protocol import Dialect
from planforge.graph import attention, queries
from planforge.graph.attention import Attention
from planforge.graph.edit import Editor
from planforge.graph.input_sizes import InputSizes, number
from planforge.rewrites.rewrite import Rewrite
from planforge.routes.knob import QUICK, THOROUGH, Offer

_ALIGNMENT = 8  # FP16 numbers: the 16 bytes that a matrix kernel reads at once


class AlignedKeys(Rewrite):
    """Where the number of masked attention's keys varies, fill it up to a multiple of 8.

    At other lengths, TensorRT 8.6 copies all the scores of unfused attention into a padded buffer,
    which takes longer than the rest of the layer.
    """

    name, order, lowest_opset, offers = "aligned_keys", 35, 13, {"compiler": THOROUGH}

    @classmethod
    def offer(cls, dialect: Dialect) -> Offer:
        return super().offer(dialect) if dialect.fuses_any_length else QUICK

    def rewrite(self, editor: Editor) -> None:
        sizes = InputSizes(editor.model)
        for found in attention.find(editor.model):
            length = sizes.of(found.operands[1])[3]
            source, axis = sizes.sources.get(length, (None, 0))
            if source is None or number(length) or found.mask is None:
                continue
            is_fixed = str((source.shape or ())[axis]) in self.fixed_dims
            lengths = [*sizes.of(found.mask)[-1:], sizes.of(found.operands[2])[2]]
            if not is_fixed and lengths == [length] * 2 and (scores := _private_scores(found)):
                _fill(editor, found, *_positions(editor, found.product, source, axis))
                for value in scores:
                    value.shape = None


def _private_scores(found: Attention) -> list[ir.Value]:
    """The tensors between the two products. Empty if anything else reads one, as they will grow."""
    values = [found.product.outputs[0]]
    while len(readers := values[-1].consumers()) == 1 and not values[-1].is_graph_output():
        if readers[0] is found.mixing:
            return values
        values.append(readers[0].outputs[0])
    return []


def _positions(
    editor: Editor, anchor: ir.Node, source: ir.Value, axis: int
) -> tuple[ir.Value, ir.Value]:
    """Which key each place takes, and whether that is its own. The filling repeats the first."""

    def op(op_type: str, *inputs: ir.Value | int) -> ir.Value:
        operands = (editor.constant("n", np.array(v)) if isinstance(v, int) else v for v in inputs)
        return editor.before(anchor, op_type, *operands)

    length = op("Gather", op("Shape", source), axis)
    filled = op("Mul", op("Div", op("Add", length, _ALIGNMENT - 1), _ALIGNMENT), _ALIGNMENT)
    places = op("Range", 0, filled, 1)
    is_own = op("Less", places, length)
    return op("Where", is_own, places, 0), is_own


def _fill(editor: Editor, found: Attention, places: ir.Value, is_own: ir.Value) -> None:
    masking, mask = found.masking, found.mask
    assert masking is not None and mask is not None and mask.dtype is not None
    dtype = mask.dtype.numpy()
    for reader, axis in ((found.product, 3), (found.mixing, 2)):
        operand, factor = queries.unscaled(queries.present_inputs(reader)[1])
        source, order = attention.untransposed(operand)
        longer = editor.before(reader, "Gather", source, places, axis=order[axis])
        longer = editor.before(reader, "Transpose", longer, perm=list(order))
        if factor != 1:
            scale = editor.constant(f"{reader.name}/scale", np.array(factor, dtype))
            longer = editor.before(reader, "Mul", longer, scale)
        reader.replace_input_with(1, longer)
    longer = editor.before(masking, "Gather", mask, places, axis=len(mask.shape or ()) - 1)
    hidden = editor.constant(f"{masking.name}/filling", np.array(-np.inf, dtype))
    longer = editor.before(masking, "Where", is_own, longer, hidden, dtype=mask.dtype)
    masking.replace_input_with(list(masking.inputs).index(mask), longer)

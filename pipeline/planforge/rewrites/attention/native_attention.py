import numpy as np
import onnx_ir as ir

from planforge.backends.protocol import Dialect
from planforge.graph import attention, bounds
from planforge.graph.attention import Attention
from planforge.graph.edit import Editor
from planforge.graph.input_sizes import InputSizes
from planforge.rewrites.rewrite import Rewrite
from planforge.routes.knob import THOROUGH

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class NativeAttention(Rewrite):
    """Make attention ONNX's own Attention op, so that the compiler need not find it."""

    name, order, offers, needs = "native_attention", 85, {"compiler": THOROUGH}, ("attention",)
    lowest_opset = 23

    @classmethod
    def suits(cls, dialect: Dialect) -> bool:
        return dialect.native_attention and super().suits(dialect)

    def rewrite(self, editor: Editor) -> None:
        sizes = InputSizes(editor.model)
        for found in attention.find(editor.model):
            if _fits(found, sizes):
                _replace(editor, found)


def _fits(found: Attention, sizes: InputSizes) -> bool:
    """The op broadcasts nothing but the mask, and takes a square root of its scale."""
    query, keys, value = map(sizes.of, found.operands)
    if not query[:2] == keys[:2] == value[:2] or found.scale <= 0:
        return False
    if found.masking and not (found.mask and sizes.covers(found.product.outputs[0], found.mask)):
        return False
    # Where a whole row is minus infinity the op gives zeros, as only a guarded softmax does.
    finite = found.mask is None or attention.leaves_finite(found.mask, bounds.Analysis())
    guarded = found.is_guarded or attention.nan_guard(found.result) is not None
    return (finite or guarded) and found.operands[0].dtype in _FLOATS


def _replace(editor: Editor, found: Attention) -> None:
    mixing, (query, keys, value), mask = found.mixing, found.operands, found.mask
    source, order = attention.untransposed(keys, (0, 1, 3, 2))
    if order != (0, 1, 2, 3):
        source = editor.before(mixing, "Transpose", source, dtype=query.dtype, perm=list(order))
    if mask is not None:
        mask = _for_every_pair(editor, mixing, _above_lowest(editor, mixing, mask), query, source)
    operands = [query, source, value, *filter(None, [mask])]
    result = editor.before(mixing, "Attention", *operands, dtype=query.dtype, scale=found.scale)
    if attention.needs_guard(found):
        result = attention.zero_nans(editor, mixing, result)
    editor.supersede(mixing.outputs[0], result)


def _above_lowest(editor: Editor, anchor: ir.Node, mask: ir.Value) -> ir.Value:
    """A runtime may take the lowest number for minus infinity."""
    dtype = mask.dtype
    if dtype is None or bounds.Analysis().of(mask)[0] > dtype.min:
        return mask
    lowest, raised = (
        editor.constant("lowest", np.array(float(dtype.min) * share, dtype.numpy()))
        for share in (1, 0.5)
    )
    test = editor.before(anchor, "Equal", mask, lowest, dtype=ir.DataType.BOOL)
    return editor.before(anchor, "Where", test, raised, mask, dtype=dtype)


def _for_every_pair(
    editor: Editor, anchor: ir.Node, mask: ir.Value, query: ir.Value, keys: ir.Value
) -> ir.Value:
    """Runtimes broadcast the op's mask over batches and heads only."""
    lengths = [editor.before(anchor, "Shape", tensor, start=2, end=3) for tensor in (query, keys)]
    ones = editor.constant("ones", ir.tensor([1, 1]))
    size = editor.before(anchor, "Concat", ones, *lengths, axis=0)
    return editor.before(anchor, "Expand", mask, size, dtype=mask.dtype)

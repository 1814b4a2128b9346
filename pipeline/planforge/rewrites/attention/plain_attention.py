import onnx_ir as ir

from planforge.graph import attention
from planforge.graph.edit import Editor
from planforge.rewrites.rewrite import ON_GPUS, Rewrite


class PlainAttention(Rewrite):
    """Leave only a scale, an added mask and the softmax between attention's two products.

    That is what a compiler looks for. Exporters also write masks over the scores, zero the
    softmax's NaNs, and turn the keys in several steps.
    """

    name, order, offers = "plain_attention", 25, ON_GPUS

    def rewrite(self, editor: Editor) -> None:
        for found in attention.find(editor.model):
            attention.transpose_once(editor, found)
            found = attention.add_the_mask(editor, found)
            needs_guard = attention.needs_guard(found)
            found.mixing.replace_input_with(0, found.softmax.outputs[0])
            if needs_guard:
                _guard(editor, found.result)


def _guard(editor: Editor, result: ir.Value) -> None:
    node = result.producer()
    assert node is not None
    copy = editor.before(node, node.op_type, *node.inputs, dtype=result.dtype, **node.attributes)
    copy.shape = result.shape
    editor.supersede(result, attention.zero_nans(editor, node, copy))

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
            mixing, weights = found.mixing, found.softmax.outputs[0]
            if attention.needs_guard(found):
                result = editor.before(mixing, "MatMul", weights, mixing.inputs[1])
                result.type, result.shape = mixing.outputs[0].type, mixing.outputs[0].shape
                editor.supersede(mixing.outputs[0], attention.zero_nans(editor, mixing, result))
            else:
                mixing.replace_input_with(0, weights)

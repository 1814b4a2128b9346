import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.graph.patch_embeddings import Embedding, find
from planforge.rewrites.rewrite import ON_GPUS, Rewrite


class PatchMatmul(Rewrite):
    """Embed a vision transformer's patches by a matrix product, which is never quantized.

    As a convolution it has three channels and a huge kernel, which no library has fast code for.
    """

    name, order, offers = "patch_matmul", 40, ON_GPUS

    def rewrite(self, editor: Editor) -> None:
        for embedding in list(find(editor.model)):
            _multiply(editor, embedding)

    def unquantized(self, model: ir.Model) -> dict[str, str]:
        why = "it becomes a matrix product, which has no scales"
        return {queries.name_of(embedding.conv): why for embedding in find(model)}


def _multiply(editor: Editor, embedding: Embedding) -> None:
    conv, rows, columns = embedding.conv, embedding.rows, embedding.columns
    image, weights, *bias = queries.present_inputs(conv)
    filters = queries.constant(weights)
    assert filters is not None
    outputs, channels, height, width = filters.shape
    cut = editor.reshaped(conv, image, 0, channels, rows, height, columns, width)
    gathered = editor.before(conv, "Transpose", cut, dtype=image.dtype, perm=[0, 2, 4, 1, 3, 5])
    flat = editor.reshaped(conv, gathered, 0, rows * columns, channels * height * width)
    matrix = np.ascontiguousarray(filters.reshape(outputs, -1).T)
    operands = [flat, editor.constant(f"{weights.name}/matrix", matrix)]
    tokens = editor.before(conv, "MatMul", *operands, dtype=image.dtype)
    if bias:
        tokens = editor.before(conv, "Add", tokens, *bias, dtype=image.dtype)
    # Something may still read the shape of the convolution's result.
    turned = editor.before(conv, "Transpose", tokens, dtype=image.dtype, perm=[0, 2, 1])
    editor.supersede(conv.outputs[0], editor.reshaped(conv, turned, 0, outputs, rows, columns))
    editor.supersede(embedding.tokens, tokens)

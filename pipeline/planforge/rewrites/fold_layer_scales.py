import numpy as np
import onnx_ir as ir

from planforge.graph import channel_scales, queries
from planforge.graph.edit import Editor
from planforge.rewrites.rewrite import Rewrite
from planforge.routes.knob import FIRST_GUESS


class FoldLayerScales(Rewrite):
    """Fold a scale of each channel, such as DINOv2's LayerScale, into the product before it.

    That spares a kernel, and lets the product's bias fuse with the residual and the norm. A
    compiler fuses the scale itself. One number for all channels is left: attention's has a pattern.
    """

    name, order, before_precision = "fold_layer_scales", 6, True
    offers = dict.fromkeys(("gpu",), FIRST_GUESS)

    def rewrite(self, editor: Editor) -> None:
        for product in [n for n in editor.model.graph.all_nodes() if queries.op(n) == "MatMul"]:
            _fold_into(editor, product)


def _fold_into(editor: Editor, product: ir.Node) -> None:
    weights, result = queries.constant(product.inputs[1]), product.outputs[0]
    if weights is None or weights.ndim != 2 or not queries.is_fp32(result):
        return
    found = channel_scales.following(result, weights.shape[1], -1, len(result.shape or ()) or 1)
    if len(np.unique(found.gain)) < 2:
        return

    def stored(part: str, array: np.ndarray) -> ir.Value:
        return editor.constant(f"{product.name}/folded_{part}", array.astype(weights.dtype))

    product.replace_input_with(1, stored("weights", weights * found.gain))
    if found.shift.any():
        name = result.name = editor.fresh(f"{result.name}/scaled")  # its statistics are outdated
        added = editor.node(f"{name}/Add", "Add", [stored("bias", found.shift), result])
        result = editor.after_definition(result, added)
    editor.supersede(found.result, result)

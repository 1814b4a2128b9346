import onnx_ir as ir

from planforge.graph import attention, queries
from planforge.graph.edit import Editor
from planforge.rewrites.rewrite import ON_GPUS, Rewrite


class PlainAttention(Rewrite):
    """Leave only a scale, an added mask and the softmax between attention's two products.

    That is what a compiler looks for. Exporters also write masks over the scores, zero the
    softmax's NaNs, turn the keys in several steps, and add a bias of positions before the mask.
    """

    name, order, offers = "plain_attention", 25, ON_GPUS

    def rewrite(self, editor: Editor) -> None:
        # ONNX Runtime's fused ops take one term. A compiler may broadcast each, with less to read.
        if not self.dialect.compiles:
            _add_terms_first(editor)
        for found in attention.find(editor.model):
            attention.transpose_once(editor, found)
            found = attention.add_the_mask(editor, found)
            needs_guard = attention.needs_guard(found)
            found.mixing.replace_input_with(0, found.softmax.outputs[0])
            if needs_guard:
                _guard(editor, found.result)


def _add_terms_first(editor: Editor) -> None:
    """(scores + bias) + mask becomes scores + (bias + mask), a sum that the layers can share."""
    sums: dict[tuple[ir.Value, ir.Value], ir.Value] = {}
    for softmax in [node for node in editor.model.graph if queries.op(node) == "Softmax"]:
        outer = queries.made_by(softmax.inputs[0], "Add")
        if outer is None or attention.mixing_product(softmax.outputs[0]) is None:
            continue
        for biased, mask in _both_ways(outer):
            inner = queries.made_by(biased, "Add")
            pairs = _both_ways(inner) if inner and queries.sole_consumer(biased) else ()
            if found := next((pair for pair in pairs if _is_product(pair[0])), None):
                scores, bias = found
                if (bias, mask) not in sums:
                    sums[bias, mask] = editor.before(outer, "Add", bias, mask, dtype=mask.dtype)
                outer.replace_input_with(0, scores)
                outer.replace_input_with(1, sums[bias, mask])
                break
    editor.finish()


def _both_ways(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    left, right = queries.present_inputs(node)
    return [(left, right), (right, left)]


def _is_product(scores: ir.Value) -> bool:
    return queries.made_by(queries.unscaled(scores)[0], "MatMul") is not None


def _guard(editor: Editor, result: ir.Value) -> None:
    node = result.producer()
    assert node is not None
    copy = editor.before(node, node.op_type, *node.inputs, dtype=result.dtype, **node.attributes)
    copy.shape = result.shape
    editor.supersede(result, attention.zero_nans(editor, node, copy))

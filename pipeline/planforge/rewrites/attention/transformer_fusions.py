import onnx_ir as ir

from planforge.backends import local_tools
from planforge.backends.protocol import Refused
from planforge.graph import cleanup, files, queries
from planforge.graph.edit import Editor
from planforge.rewrites.rewrite import ON_GPUS, Rewrite


class TransformerFusions(Rewrite):
    """Apply the fusions of `onnxruntime.transformers`, to a graph of up to 1 GB.

    They match by pattern and prove nothing, so only the gates vouch for them.
    """

    name, order, offers, exact = "transformer_fusions", 100, ON_GPUS, False
    domain, needs = "com.microsoft", ("attention",)

    def rewrite(self, editor: Editor) -> None:
        if files.is_large(editor.model):
            raise Refused("transformer_fusions cannot take a model this large.")
        if any(map(_adds_axes, editor.model.graph.all_nodes())):
            return
        types = [value.type for value in editor.model.graph.inputs]
        proto = ir.to_proto(ir.external_data.load_to_model(editor.model))
        fused = ir.from_proto(local_tools.fuse_transformer(proto))
        left = {value.name for value in fused.graph.inputs}
        for index, value in enumerate(editor.model.graph.inputs):
            if value.name not in left and not value.uses():  # as a packed graph's mask may be
                fused.graph.inputs.insert(index, ir.val(value.name, value.dtype, value.shape))
        if [value.type for value in fused.graph.inputs] == types:  # it may drop or narrow one
            fused.opset_imports[self.domain] = 1
            cleanup.name_nodes(fused)
            editor.model = fused


def _adds_axes(node: ir.Node) -> bool:
    """By broadcasting one number, which the fusions would take for a plain scalar."""
    operands = queries.present_inputs(node)
    if queries.op(node) not in ("Add", "Div", "Mul") or any(v.shape is None for v in operands):
        return False
    numbers = list(map(queries.scalar, operands))
    return None in numbers and numbers != queries.numbers(node)

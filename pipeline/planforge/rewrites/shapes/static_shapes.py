import onnx_ir as ir

from planforge.graph import cleanup
from planforge.graph.edit import Editor
from planforge.rewrites.rewrite import Rewrite
from planforge.routes.knob import FIRST_GUESS, QUICK, THOROUGH


class StaticShapes(Rewrite):
    """Write the sizes that every profile fixes into the graph."""

    name, order, needs = "static_shapes", 10, ("fixed_dims",)
    offers = {"compiler": THOROUGH, "gpu": FIRST_GUESS, "cpu": QUICK}

    def rewrite(self, editor: Editor) -> None:
        model, sizes = editor.model, self.fixed_dims
        if not sizes:
            return
        for value in (*model.graph.inputs, *model.graph.outputs):
            if value.shape is not None:
                value.shape = ir.Shape(
                    [d if isinstance(d, int) else sizes.get(str(d.value), d) for d in value.shape]
                )
        for node in model.graph.all_nodes():
            for value in node.outputs:
                value.shape = value.shape if value.is_graph_output() else None
        cleanup.infer_types(model)
        cleanup.fold_constants(model)

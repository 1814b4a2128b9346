import contextlib
import math

import onnx_ir as ir

from planforge.backends.protocol import Refused
from planforge.graph import queries, running
from planforge.graph.edit import Editor
from planforge.io.frames import Array
from planforge.rewrites.rewrite import Rewrite
from planforge.rewrites.shapes.lean_shapes import LeanShapes
from planforge.routes.knob import FIRST_GUESS

_ARRANGING = frozenset("Cast Concat Reshape Resize Slice Squeeze Transpose Unsqueeze".split())
_LARGEST = 1 << 22  # elements


class FoldResizes(Rewrite):
    """Store a resized weight, such as position embeddings that are fitted to the image.

    TensorRT would resize it in every call. ONNX Runtime stores it by itself.
    """

    name, order, offers = "fold_resizes", 23, dict.fromkeys(("compiler",), FIRST_GUESS)
    helped_by = (LeanShapes,)  # it finds that the target is fixed

    def rewrite(self, editor: Editor) -> None:
        arranged = set[ir.Value]()  # from weights alone
        for node in [node for node in editor.model.graph if queries.op(node) in _ARRANGING]:
            others = set(queries.present_inputs(node)) - arranged
            if any(value.const_value is None or value.is_graph_input() for value in others):
                continue
            arranged.add(result := node.outputs[0])
            if node.op_type == "Resize" and _is_small(result) and not result.is_graph_output():
                with contextlib.suppress(Refused):
                    once = editor.constant(f"{node.name}/once", _computed(editor.model, result))
                    result.replace_all_uses_with(once)


def _is_small(value: ir.Value) -> bool:
    shape = value.shape
    return shape is not None and shape.is_static() and math.prod(shape.numpy()) <= _LARGEST


def _computed(model: ir.Model, value: ir.Value) -> Array:
    """By ONNX Runtime, as the gates' reference is. Runtimes differ in some modes."""
    graph = ir.convenience.extract(model.graph, [], [value])
    with running.opened(ir.Model(graph, ir_version=model.ir_version)) as run:
        [array] = run({}).values()
    return array

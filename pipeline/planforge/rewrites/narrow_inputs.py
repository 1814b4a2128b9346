import onnx_ir as ir

from planforge.graph import input_types, interface, queries
from planforge.graph.edit import Editor
from planforge.rewrites.rewrite import Rewrite
from planforge.routes.knob import Offer
from planforge.shapes import narrowing


class NarrowInputs(Rewrite):
    """Take FP32 inputs as FP16, which halves their upload. Needs the `loader` interface.

    No ready-made space has it. A search adds it when it times uploads.
    """

    name, order, exact = narrowing.KNOB, 90, False
    offers = dict.fromkeys(("compiler", "gpu", "cpu"), Offer())

    def rewrite(self, editor: Editor) -> None:
        names = narrowing.narrowed(interface.signature(editor.model))
        inputs = [value for value in editor.model.graph.inputs if value.name in names]
        readers = [(value, reader) for value in inputs for reader in value.consumers()]
        input_types.narrow(editor.model, dict.fromkeys(names, "float16"), [], [])
        for value, reader in readers:  # a graph in FP16 needs neither cast
            to_half = (
                queries.op(reader) == "Cast" and reader.outputs[0].dtype == ir.DataType.FLOAT16
            )
            if to_half and not reader.outputs[0].is_graph_output():
                reader.outputs[0].replace_all_uses_with(value)

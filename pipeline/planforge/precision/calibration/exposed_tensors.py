"""Making a graph's inner tensors its outputs, those in If and Loop bodies included."""

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor

_FLOAT = ir.DataType.FLOAT


def tap(model: ir.Model) -> dict[str, str]:
    """Returns output name -> the name of the tensor whose values it holds."""
    taps = _Taps(model).collect(model.graph)
    model.graph.outputs.extend([value for value in taps if not value.is_graph_output()])
    return {queries.name_of(value): name for value, name in taps.items()}


class _Taps:
    def __init__(self, model: ir.Model) -> None:
        self._editor = Editor(model)

    def collect(self, graph: ir.Graph) -> dict[ir.Value, str]:
        found: dict[ir.Value, str] = {}
        for node in list(graph):
            found |= {v: queries.name_of(v) for v in node.outputs if queries.is_fp32(v)}
            bodies = queries.bodies(node)
            if queries.op(node) == "If":
                found |= self._lift_from_branches(node, bodies)
            elif queries.op(node) == "Loop":
                found |= self._lift_from_loop(node, bodies[0])
        return found

    def _append(
        self, graph: ir.Graph, op_type: str, *inputs: ir.Value, **attributes: int
    ) -> ir.Value:
        node = self._editor.node("tap", op_type, inputs, _FLOAT, None, "", **attributes)
        graph.append(node)
        return node.outputs[0]

    def _flat(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        return self._append(graph, "Reshape", value, self._editor.constant("tap", np.array([-1])))

    def _new_output(self, node: ir.Node) -> ir.Value:
        node.resize_outputs(len(node.outputs) + 1)
        value = node.outputs[-1]
        value.name, value.type = self._editor.fresh("tap"), ir.TensorType(_FLOAT)
        return value

    def _zero(self) -> ir.Value:
        return self._editor.constant("tap", np.zeros(1, np.float32))

    def _lift_from_branches(self, node: ir.Node, branches: list[ir.Graph]) -> dict[ir.Value, str]:
        lifted = {}
        for own, inner in [(branch, self.collect(branch)) for branch in branches]:
            for value, name in inner.items():
                for branch in branches:
                    branch.outputs.append(
                        self._flat(branch, value if branch is own else self._zero())
                    )
                lifted[self._new_output(node)] = name
        return lifted

    def _lift_from_loop(self, node: ir.Node, body: ir.Graph) -> dict[ir.Value, str]:
        """Carries each tensor's last values and the peak of the earlier ones: bounded memory."""
        carried = len(node.inputs) - 2
        if len(node.outputs) > carried:  # new carried values would have to go before scan outputs
            return self._lift_peaks(node, body)
        lifted = {}
        inner = self.collect(body) | {
            v: queries.name_of(v) for v in body.inputs if queries.is_fp32(v)
        }
        for value, name in inner.items():
            earlier = ir.val(self._editor.fresh("tap"), _FLOAT, [None])
            body.inputs.append(earlier)
            peak = self._append(body, "ReduceMax", self._append(body, "Abs", earlier))
            body.outputs.append(self._append(body, "Concat", self._flat(body, value), peak, axis=0))
            node.resize_inputs(len(node.inputs) + 1)
            node.replace_input_with(len(node.inputs) - 1, self._zero())
            lifted[self._new_output(node)] = name
        return lifted

    def _lift_peaks(self, node: ir.Node, body: ir.Graph) -> dict[ir.Value, str]:
        lifted = {}
        for value, name in self.collect(body).items():
            magnitudes = self._append(body, "Abs", self._flat(body, value))
            body.outputs.append(self._append(body, "ReduceMax", magnitudes))
            lifted[self._new_output(node)] = name
        return lifted

"""A graph without its weights' values: enough to tell retraining from a change of structure."""

import hashlib
from dataclasses import dataclass

import onnx_ir as ir

from planforge.graph import queries


@dataclass(frozen=True)
class Outline:
    parts: dict[str, str]  # a node, input or weight -> all about it but a weight's values
    weights: dict[str, str]  # name -> the hash of its values

    @staticmethod
    def of(model: ir.Model) -> "Outline":
        parts = {f"input {v.name!r}": f"{v.type}{v.shape}" for v in model.graph.inputs}
        parts["the outputs"] = str([value.name for value in model.graph.outputs])
        parts |= wiring(model)
        tensors = weights(model)
        parts |= {f"weight {name!r}": f"{t.dtype}{t.shape}" for name, t in tensors.items()}
        return Outline(parts, {name: _hash(tensor) for name, tensor in tensors.items()})

    def difference(self, earlier: "Outline") -> str | None:
        for name in {**earlier.parts, **self.parts}:
            old, new = earlier.parts.get(name), self.parts.get(name)
            if old is None or new is None:
                return f"{name} is {'new' if new else 'gone'}"
            if old != new:
                return f"{name} was {old} and is {new}"
        return None


def wiring(model: ir.Model) -> dict[str, str]:
    parts = {}
    for node in model.graph.all_nodes():
        sides = ([v and v.name for v in side] for side in (node.inputs, node.outputs))
        attributes = sorted(map(_attribute, node.attributes.values()))
        parts[f"node {node.name!r}"] = "{}{} -> {} {}".format(node.op_type, *sides, attributes)
    return parts


def weights(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return {queries.name_of(v): v.const_value for v in values if v.const_value is not None}


def _hash(tensor: ir.TensorProtocol) -> str:
    return hashlib.sha256(tensor.tobytes()).hexdigest()[:16]


def _attribute(attribute: ir.Attr) -> str:
    if attribute.type == ir.AttributeType.TENSOR:
        return f"{attribute.name}={_hash(attribute.as_tensor())}"
    return attribute.name + (
        "" if attribute.type == ir.AttributeType.GRAPH else f"={attribute.value}"
    )

"""The nodes that can be quantized: products of an activation and a constant weight."""

from dataclasses import dataclass

import onnx_ir as ir

from planforge.graph import queries
from planforge.io.frames import Array

POOLS = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool"})
# Integer kernels work on 16 channels at a time, and gain nothing on fewer.
_NARROWEST = 16


@dataclass(frozen=True)
class Site:
    node: ir.Node
    activation: ir.Value
    axis: int  # of the weight's output channels

    @property
    def weight(self) -> ir.Value:
        return queries.present_inputs(self.node)[1]

    @property
    def name(self) -> str:
        return queries.name_of(self.node)

    @property
    def is_conv(self) -> bool:
        return self.node.op_type.startswith("Conv")

    @property
    def weights(self) -> Array:
        assert self.weight.const_value is not None
        return self.weight.const_value.numpy()


def find(model: ir.Model) -> list[Site]:
    return [site for node in queries.data_nodes(model) if (site := _site(node))]


def _site(node: ir.Node) -> Site | None:
    kind, activation, weight = (
        queries.op(node),
        queries.input_at(node, 0),
        queries.input_at(node, 1),
    )
    if activation is None or weight is None or weight.const_value is None:
        return None
    shape, attribute = weight.const_value.shape.numpy(), node.attributes.get_int
    if weight.const_value.dtype != ir.DataType.FLOAT:
        return None
    if kind == "Conv" or (kind == "ConvTranspose" and attribute("group", 1) == 1):
        axis = int(kind == "ConvTranspose")
        return Site(node, activation, axis) if shape[axis] >= _NARROWEST else None
    if kind in ("MatMul", "Gemm") and len(shape) == 2 and min(shape) >= _NARROWEST:
        plain = not attribute("transA", 0) and node.attributes.get_float("alpha", 1) == 1
        return Site(node, activation, 1 - attribute("transB", 0)) if plain else None
    return None


def after_activation(value: ir.Value) -> ir.Value:
    """Past a ReLU or a clip, which integer kernels apply as they round."""
    reader = queries.sole_consumer(value)
    return reader.outputs[0] if reader and queries.op(reader) in ("Relu", "Clip") else value


def observed_tensors(model: ir.Model) -> dict[str, int]:
    """The tensors that some placement may quantize -> the axis of their channels."""
    sites = find(model)
    near_convs = {after_activation(site.node.outputs[0]) for site in sites if site.is_conv}
    near_convs |= {site.activation for site in sites if site.is_conv}
    for node in model.graph.all_nodes():
        if queries.op(node) in POOLS | {"Add"} and any(
            value in near_convs for value in node.inputs
        ):
            near_convs.update(queries.present_inputs(node), [after_activation(node.outputs[0])])
    observed = {queries.name_of(value): 1 for value in near_convs if value.const_value is None}
    return observed | {queries.name_of(site.activation): -1 for site in sites if not site.is_conv}


def rectified_addends(model: ir.Model) -> list[tuple[str, str]]:
    """Each convolution's result that goes only into a sum and a ReLU, with the other addend."""
    found = []
    for site in find(model):
        result = site.node.outputs[0]
        add = queries.sole_consumer(result) if site.is_conv else None
        if (
            add
            and queries.op(add) == "Add"
            and queries.op(queries.sole_consumer(add.outputs[0])) == "Relu"
        ):
            others = (v for v in queries.present_inputs(add) if v is not result)
            found += [(queries.name_of(result), queries.name_of(other)) for other in others]
    return found

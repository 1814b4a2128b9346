"""The nodes that can be quantized: products of an activation and a constant weight."""

from dataclasses import dataclass

import onnx_ir as ir

from planforge.frames import Array
from planforge.graph import walk

POOLS = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool"})
# Integer kernels work on 16 channels at a time, and gain nothing on fewer.
_NARROWEST = 16


@dataclass(frozen=True)
class Site:
    node: ir.Node
    activation: ir.Value
    weight: ir.Value
    axis: int  # of the weight's output channels

    @property
    def name(self) -> str:
        return walk.name_of(self.node)

    @property
    def is_conv(self) -> bool:
        return self.node.op_type.startswith("Conv")

    @property
    def weights(self) -> Array:
        assert self.weight.const_value is not None
        return self.weight.const_value.numpy()


def find(model: ir.Model) -> list[Site]:
    return [site for node in walk.data_nodes(model) if (site := _site(node))]


def _site(node: ir.Node) -> Site | None:
    kind, activation, weight = walk.op(node), walk.input_at(node, 0), walk.input_at(node, 1)
    if activation is None or weight is None or weight.const_value is None:
        return None
    shape, attribute = weight.const_value.shape.numpy(), node.attributes.get_int
    if weight.const_value.dtype != ir.DataType.FLOAT:
        return None
    if kind == "Conv" or (kind == "ConvTranspose" and attribute("group", 1) == 1):
        axis = int(kind == "ConvTranspose")
        return Site(node, activation, weight, axis) if shape[axis] >= _NARROWEST else None
    if kind in ("MatMul", "Gemm") and len(shape) == 2 and min(shape) >= _NARROWEST:
        plain = not attribute("transA", 0) and node.attributes.get_float("alpha", 1) == 1
        return Site(node, activation, weight, 1 - attribute("transB", 0)) if plain else None
    return None


def after_activation(value: ir.Value) -> ir.Value:
    """Past a ReLU or a clip, which integer kernels apply as they round."""
    reader = walk.sole_consumer(value)
    return reader.outputs[0] if reader and walk.op(reader) in ("Relu", "Clip") else value


def observed_tensors(model: ir.Model) -> dict[str, bool]:
    """The tensors that some placement may quantize -> whether a matrix product reads it."""
    sites = find(model)
    near_convs = {after_activation(site.node.outputs[0]) for site in sites if site.is_conv}
    near_convs |= {site.activation for site in sites if site.is_conv}
    for node in model.graph.all_nodes():
        if walk.op(node) in POOLS | {"Add"} and any(value in near_convs for value in node.inputs):
            near_convs.update(walk.present_inputs(node), [after_activation(node.outputs[0])])
    observed = {walk.name_of(value): False for value in near_convs if value.const_value is None}
    return observed | {walk.name_of(site.activation): True for site in sites if not site.is_conv}

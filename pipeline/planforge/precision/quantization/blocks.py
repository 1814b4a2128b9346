"""A transformer's blocks: an attention, its projections and the layers up to the next one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from planforge.graph import attention, queries
from planforge.graph.attention import Attention
from planforge.graph.input_sizes import InputSizes, number
from planforge.precision.quantization import sites
from planforge.precision.quantization.sites import Site

_FARTHEST = 12  # nodes between attention and a projection, as with rotary positions and a norm


@dataclass(frozen=True)
class Block:
    attention: Attention
    output: list[Site]  # those that read attention's result
    sites: list[Site] = field(default_factory=list)  # all, those included

    @property
    def nodes(self) -> list[ir.Node]:
        return [*(site.node for site in self.sites), *self.attention.nodes]

    def residuals(self) -> Iterator[tuple[ir.Node, int]]:
        """Each sum that ends a branch, with the position of the input that skipped the branch."""
        for site in self.sites:
            value = site.node.outputs[0]
            while (node := queries.sole_consumer(value)) and queries.op(node) in ("Add", "Mul"):
                slot = int(node.inputs[0] is value)
                if (other := queries.present_inputs(node)[slot]).const_value is None:
                    if node.op_type == "Add" and len(queries.consumers(other)) > 1:
                        yield node, slot
                    break
                value = node.outputs[0]


def find(model: ir.Model) -> list[Block]:
    products = {site.node: site for site in sites.find(model) if not site.is_conv}
    attentions = list(attention.find(model))
    if not attentions:
        return []
    sizes = InputSizes(model)
    found = [
        Block(one, _nearest([one.mixing], products, lambda n: queries.consumers(n.outputs[0])))
        for one in attentions
        if all(queries.is_fp32(value) and _has_fixed_heads(value, sizes) for value in one.operands)
    ]
    owners: dict[ir.Node, int] = {}
    for index, block in enumerate(found):
        makers = filter(None, (value.producer() for value in block.attention.operands))
        for site in (*_nearest(makers, products, _sources), *block.output):
            owners.setdefault(site.node, index)
    latest = {block.attention.mixing: index for index, block in enumerate(found)}
    for node in model.graph.all_nodes():
        if earlier := [latest[source] for source in _sources(node) if source in latest]:
            latest.setdefault(node, max(earlier))
            # What follows a pooling of the tokens is the model's head.
            if node in products and _has_tokens(products[node].activation):
                owners.setdefault(node, latest[node])
    for node, site in products.items():
        if node in owners:
            found[owners[node]].sites.append(site)
    return found


def _has_tokens(activation: ir.Value) -> bool:
    """GPT-2 merges its batch and its tokens for each product."""
    shape, merging = activation.shape or (), queries.made_by(activation, "Reshape")
    before = (queries.present_inputs(merging)[0].shape if merging else None) or ()
    return len(shape) > 2 or (len(before) > 2 and shape[-1:] == before[-1:])


def _has_fixed_heads(value: ir.Value, sizes: InputSizes) -> bool:
    source, order = attention.untransposed(value)
    return source.shape is not None and bool(number(sizes.of(source)[order[1]]))


def _sources(node: ir.Node) -> Iterable[ir.Node]:
    return () if queries.op(node) in queries.SHAPE_READERS else node.predecessors()


def _nearest(
    starts: Iterable[ir.Node],
    products: Mapping[ir.Node, Site],
    step: Callable[[ir.Node], Iterable[ir.Node]],
) -> list[Site]:
    found: dict[ir.Node, Site] = {}
    front = list(starts)
    for _ in range(_FARTHEST):
        found |= {node: products[node] for node in front if node in products}
        front = list({other: 0 for node in front if node not in products for other in step(node)})
    return list(found.values())


def observed_tensors(model: ir.Model) -> dict[str, int]:
    """Those that only whole blocks quantize -> the axis of their heads or channels."""
    observed = {}
    for block in find(model):
        observed[queries.name_of(block.attention.softmax.outputs[0])] = 1
        for source, order in map(attention.untransposed, block.attention.operands):
            observed[queries.name_of(source)] = order[1]
        for node, slot in block.residuals():
            observed[queries.name_of(queries.present_inputs(node)[slot])] = -1
    return observed

"""Adding nodes and constants to a model under names that are not taken."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from planforge.graph import queries
from planforge.io.frames import Array


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken: set[str | None] = set()
        for graph in model.graphs():
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._taken.update((node.name, *(value.name for value in node.outputs)))

    def fresh(self, wish: str) -> str:
        name, count = wish, 1
        while name in self._taken:
            count += 1
            name = f"{wish}_{count}"
        self._taken.add(name)
        return name

    def constant(
        self, wish: str, content: Array | ir.TensorProtocol, beside: ir.Node | None = None
    ) -> ir.Value:
        """An initializer of the main graph, which subgraphs can see too, or of `beside`'s graph."""
        name = self.fresh(wish)
        tensor = ir.tensor(content, name=name)
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        graph = self.model.graph if beside is None else beside.graph
        assert graph is not None
        graph.register_initializer(value)
        return value

    def node(
        self,
        wish: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        dtype: ir.DataType | None = None,
        shape: ir.Shape | None = None,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Node:
        """A node with one output, not yet in any graph."""
        if domain:
            self.model.opset_imports[domain] = 1
        name = self.fresh(wish)
        output = ir.val(self.fresh(f"{name}_output"), dtype, shape)
        return ir.node(op_type, inputs, attributes, domain=domain, outputs=[output], name=name)

    def before(
        self, anchor: ir.Node, op_type: str, *inputs: ir.Value | None, **rest: Any
    ) -> ir.Value:
        """Inserts a new node ahead of `anchor`, and returns its output."""
        node = self.node(f"{anchor.name}/{op_type}", op_type, inputs, **rest)
        anchor.prepend(node)
        return node.outputs[0]

    def reshaped(self, anchor: ir.Node, value: ir.Value, *sizes: int) -> ir.Value:
        """A size of 0 keeps that of `value`."""
        target = self.constant(f"{anchor.name}/sizes", np.array(sizes))
        return self.before(anchor, "Reshape", value, target, dtype=value.dtype)

    def after_definition(self, value: ir.Value, node: ir.Node) -> ir.Value:
        """Inserts `node` where every reader of `value` can see it, and returns its output."""
        if producer := value.producer():
            producer.append(node)
        else:
            assert value.graph is not None
            value.graph[0].prepend(node)
        return node.outputs[0]

    def quantize_dequantize(
        self, value: ir.Value, scale: ir.Value, zero: ir.Value | None, **attributes: Any
    ) -> ir.Value:
        """`value` rounded to the grid of `scale` and `zero`."""
        grid = [scale] if zero is None else [scale, zero]
        narrow = zero.dtype if zero is not None else None
        for op_type, dtype in (("QuantizeLinear", narrow), ("DequantizeLinear", scale.dtype)):
            node = self.node(
                f"{value.name}/{op_type[0]}",
                op_type,
                [value, *grid],
                dtype,
                value.shape,
                **attributes,
            )
            value = self.after_definition(value, node)
        return value

    def feed_rounded(self, reader: ir.Node, index: int, rounded: ir.Value) -> None:
        """Runtimes fuse Q/DQ with a node only within one graph, so a subgraph gets its own."""
        dequantize = rounded.producer()
        if dequantize is not None and dequantize.graph is not reader.graph:
            quantize = queries.present_inputs(dequantize)[0].producer()
            assert quantize is not None
            rounded = queries.present_inputs(quantize)[0]
            for step in (quantize, dequantize):
                dtype, grid = step.outputs[0].dtype, step.inputs[1:]
                rounded = self.before(
                    reader, step.op_type, rounded, *grid, dtype=dtype, **step.attributes
                )
        reader.replace_input_with(index, rounded)

    def supersede(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes over the name, type and readers of `old`, so statistics still apply."""
        name = old.name
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name = self.fresh(f"{name}_unused")
        new.name = name

    def finish(self) -> None:
        common.RemoveUnusedNodesPass()(self.model)

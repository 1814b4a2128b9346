"""Which nodes of a rewritten graph do the work of given nodes of the original."""

from collections.abc import Collection

import onnx_ir as ir

from planforge.graph import queries


class Lineage:
    """Made before the rewrite. It goes by names, as a rewrite may return another model."""

    def __init__(self, model: ir.Model) -> None:
        self._readers = {
            node.name: [reader.name for reader in node.successors()]
            for node in model.graph.all_nodes()
        }
        self._results = {
            node.name: [value.name for value in node.outputs] for node in model.graph.all_nodes()
        }

    def heirs(self, names: Collection[str], rewritten: ir.Model) -> list[ir.Node]:
        """The nodes that are left, and the new ones that feed what the others fed."""
        nodes = {node.name: node for node in rewritten.graph.all_nodes()}
        found = {name for name in names if name in nodes}
        lost, fed = set[str | None](), set[str | None]()
        pending: list[str | None] = [name for name in names if name not in nodes]
        while pending:
            if (name := pending.pop()) in nodes:
                fed.add(name)
            elif name not in lost:
                lost.add(name)
                pending += self._readers[name]
        results = {result for name in lost for result in self._results[name]}
        values = [value for value in rewritten.graph.outputs if value.name in results]
        values += [value for name in fed for value in queries.present_inputs(nodes[name])]
        while values:
            node = values.pop().producer()
            if node is not None and node.name not in self._readers and node.name not in found:
                found.add(queries.name_of(node))
                values += queries.present_inputs(node)
        return [node for name, node in nodes.items() if name in found]

"""The nodes that the samples leave idle. No gate could see what a lower precision does to them."""

from collections.abc import Mapping

import onnx_ir as ir

from planforge.graph import queries


def in_idle_bodies(model: ir.Model, peaks: Mapping[str, float]) -> list[ir.Node]:
    """Calibration sees only zeros in a branch that is never taken, or a loop that never starts."""
    found: list[ir.Node] = []
    for body in (body for node in model.graph.all_nodes() for body in queries.bodies(node)):
        results = (str(value.name) for node in body for value in node.outputs)
        seen = [peaks[name] for name in results if name in peaks]
        if seen and not any(seen):
            found += body.all_nodes()
    return found

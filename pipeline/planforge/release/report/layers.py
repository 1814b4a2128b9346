"""The report's rows about layers: their precision, and their time."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from planforge.backends.protocol import Layer
from planforge.precision.sensitivity.ladder import Ladder
from planforge.runtime.manifest import Manifest

# TensorRT names a fused layer after its parts. ONNX Runtime gives it an op type of its own.
_FUSED_NAME = re.compile(r" \+ | \|\| |ForeignNode|^PWN\(|^__myl")
_FUSED_KIND = re.compile(
    r"Fused|^Skip|^Bias|^Embed|Attention|Gelu|^QLinear|^QGemm|DynamicQuantize(MatMul|LSTM)|ToFloat"
)


@dataclass(frozen=True)
class NodeRow:
    nodes: tuple[str, ...]
    precision: str
    why: str  # if it is above the route's
    error: float | None
    work: float | None


def node_rows(manifest: Manifest, ladder: Ladder) -> list[NodeRow]:
    """The most sensitive first. Nodes that were measured together, and fared alike, share a row."""
    low, rows = manifest.route.get("precision", "fp32"), []
    measured = {node for group in ladder.groups for node in group.nodes}
    groups: list[tuple[Sequence[str], float | None, float | None]] = [
        (g.nodes, g.error, g.work) for g in sorted(ladder.groups, key=lambda g: -g.error)
    ]
    groups.append(([node for node in manifest.kept_high if node not in measured], None, None))
    for nodes, error, work in groups:
        fates: dict[str, list[str]] = {}
        for node in nodes:
            fates.setdefault(manifest.kept_high.get(node, low), []).append(node)
        for fate, names in fates.items():
            precision, _, why = fate.partition(":")
            rows.append(NodeRow(tuple(names), precision, why.strip(), error, work))
    return rows


def telling_ladder(manifest: Manifest, ladders: Mapping[str, Ladder]) -> tuple[str, Ladder]:
    """The released precision's. Failing that, the one that shows why it was not lowered."""
    name = manifest.route.get("precision", "fp32")
    if name not in ladders:
        name = next((other for other, ladder in ladders.items() if ladder.groups), name)
    return name, ladders.get(name, Ladder())


def is_fused(layer: Layer) -> bool:
    return bool(_FUSED_KIND.search(layer.kind) if layer.kind else _FUSED_NAME.search(layer.name))

"""What later stages know about a graph without opening it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from planforge.io import records
from planforge.shapes.signature import Signature


@dataclass(frozen=True)
class ModelFacts:
    signature: Signature
    traits: tuple[str, ...]
    sha256: str
    source: dict[str, str]

    def traits_with(self, fixed_dims: Collection[str]) -> tuple[str, ...]:
        """With the one that depends on the profiles."""
        return (*self.traits, "fixed_dims") if fixed_dims else self.traits


@dataclass(frozen=True)
class Export:
    """The export stage's folder."""

    folder: Path

    @property
    def graph(self) -> Path:
        return self.folder / "graph"

    @property
    def twin(self) -> Path:
        return self.folder / "twin"

    @property
    def runnable(self) -> Path | None:
        """The graph that ONNX Runtime runs as the reference. A model with plugins may have none."""
        if self.twin.exists():
            return self.twin
        return None if "plugins" in self.facts().traits else self.graph

    @property
    def facts_file(self) -> Path:
        return self.folder / "model.json"

    def facts(self) -> ModelFacts:
        return records.read(ModelFacts, self.facts_file)


@dataclass(frozen=True)
class Variant:
    """The exported graph after one route's graph knobs."""

    node_names: tuple[str, ...]
    precision_share: dict[str, float]
    reduced_precisions: tuple[str, ...] = ()
    kept_high: dict[str, str] = field(default_factory=dict)  # node -> its precision, and why
    keep_fp32: tuple[str, ...] = ()  # the outputs of the nodes that stay FP32


def lowest_precision(shares: Collection[str]) -> str:
    order = ("int4", "fp8", "int8", "bf16", "fp16")
    return next((name for name in order if name in shares), "fp32")

"""What later stages know about a graph without opening it."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from planforge.io import records
from planforge.shapes.signature import Signature


@dataclass(frozen=True)
class RandomNode:
    """A random op of the source, which the export has replaced by repeatable noise."""

    name: str
    op_type: str
    generator: str  # the op that draws its numbers in a graph with real noise
    parameters: dict[str, float]  # the generator's
    table: str  # the constant that its stand-in reads


@dataclass(frozen=True)
class ModelFacts:
    signature: Signature
    traits: tuple[str, ...]
    sha256: str
    source: dict[str, str]
    random_nodes: tuple[RandomNode, ...] = ()
    noisy_outputs: tuple[str, ...] = ()
    frozen_inputs: tuple[str, ...] = ()  # the source's inputs that are constants at their default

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

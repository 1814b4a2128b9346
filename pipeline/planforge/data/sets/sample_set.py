"""The prepare stage's folder."""

from dataclasses import dataclass
from pathlib import Path

from planforge.data.batches.layout import Layout
from planforge.data.sets.sample_file import SampleFile
from planforge.io import records


@dataclass(frozen=True)
class SetFacts:
    layout: Layout
    samples: int
    sha256: str
    random: bool
    class_outputs: tuple[str, ...]  # those whose largest value tends to be at the label


@dataclass(frozen=True)
class SampleSet:
    """Each set has a folder of its own, so a stage depends only on the set that it may read."""

    folder: Path

    @property
    def samples(self) -> SampleFile:
        return SampleFile(self.folder / "samples.bin")

    @property
    def facts_file(self) -> Path:
        return self.folder / "set.json"

    def facts(self) -> SetFacts:
        return records.read(SetFacts, self.facts_file)

"""The prepare stage's folder."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.data.sets.sample_file import SampleFile
from planforge.io import records


@dataclass(frozen=True)
class SetFacts:
    layout: Layout
    samples: int
    sha256: str
    random: bool
    class_outputs: tuple[str, ...]  # those whose largest value tends to be at the label
    distinct_acceptance: int  # the acceptance set's samples, with copies counted once
    probability_outputs: tuple[str, ...] = ()  # those that add up to 1 in every sample


@dataclass(frozen=True)
class Preview:
    """Selection samples with their reference outputs, while the other sets are still to come."""

    samples: Iterable[Sample]
    layout: Layout
    class_outputs: tuple[str, ...] = ()
    is_whole: bool = False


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

"""Where things are in a project. dvc.yaml spells out the same paths."""

import os
from dataclasses import dataclass
from pathlib import Path

from planforge.data.sets.sample_set import SampleSet
from planforge.graph.metadata import Export
from planforge.tuning.target import TargetFolder

CACHE = ".planforge"


@dataclass(frozen=True)
class Workspace:
    root: Path = Path()

    @property
    def home(self) -> Path:
        """The user's own copy of the project. A queued experiment runs in a temporary one."""
        here, main = self.root.resolve(), os.environ.get("DVC_ROOT")
        top = next((p for p in (here, *here.parents) if (p / ".dvc").is_dir()), None)
        return Path(main) / here.relative_to(top) if main and top else here

    @property
    def cache(self) -> Path:
        """What outlives a stage: journals, timing caches, remembered fingerprints."""
        return Path(os.environ.get("PLANFORGE_CACHE_DIR") or self.home / CACHE).resolve()

    @property
    def slices(self) -> Path:
        return self.root / "build" / "_config"

    def slice(self, stage: str, name: str) -> Path:
        return self.slices / stage / f"{name}.json"

    def export(self, name: str) -> Export:
        return Export(self.root / "build" / "_exports" / name / "model")

    def samples(self, export: str) -> Path:
        return self.root / "build" / "_exports" / export / "samples"

    def sample_set(self, export: str, name: str) -> SampleSet:
        return SampleSet(self.samples(export) / name)

    def target(self, name: str) -> TargetFolder:
        return TargetFolder(self.root / "build" / name)

    def release(self, name: str) -> Path:
        return self.root / "releases" / name

    def lost_release(self, name: str) -> bool:
        """Whether a release that DVC has recorded is not here."""
        lock = self.root / "dvc.lock"
        recorded = (
            lock.is_file() and f"  serialize@{name}:".encode() in lock.read_bytes().splitlines()
        )
        return recorded and not self.release(name).exists()

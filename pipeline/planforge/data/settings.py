from dataclasses import dataclass, field
from typing import Literal

from planforge.errors import ConfigError
from planforge.hub import check_revision


@dataclass(frozen=True)
class TokenizerSettings:
    path: str | None = None
    """A `tokenizer.json`: in the project, or in `repo` if that is set."""
    repo: str | None = None
    """A repository on the Hugging Face hub."""
    revision: str | None = None
    """The commit of `repo`, in full."""
    max_length: int = 128
    """Longer texts are cut to this many tokens."""


@dataclass(frozen=True)
class RandomSettings:
    samples: int = 64
    """How many samples to generate."""
    sizes: dict[str, int] = field(default_factory=dict)
    """A size for each dynamic dimension other than the batch."""


@dataclass(frozen=True)
class DataSettings:
    path: str | None = None
    """The file or folder with the samples."""
    format: Literal["auto", "arrays", "text", "random"] = "auto"
    """`auto` goes by the file's ending."""
    seed: int = 0
    """Seeds the split into sets, and random data."""
    calibration_samples: int = 128
    """The size of the calibration set, which never takes over a quarter of the samples."""
    mask: str | None = "auto"
    """The input that marks real tokens with 1 and padding with 0. `auto` goes by name."""
    tokenizer: TokenizerSettings = field(default_factory=TokenizerSettings)
    random: RandomSettings = field(default_factory=RandomSettings)

    def check(self) -> None:
        if not self.path and self.format != "random":
            fix = "name your samples, or set data.format=random for a first try."
            raise ConfigError("data.path", self.path, "no samples are named.", fix)
        check_revision("data.tokenizer", self.tokenizer.repo, self.tokenizer.revision)
        for key, count in (
            ("calibration_samples", self.calibration_samples),
            ("tokenizer.max_length", self.tokenizer.max_length),
            ("random.samples", self.random.samples),
        ):
            if count < 1:
                raise ConfigError(f"data.{key}", count, "it is not positive.", "use 1 or more.")

    def local_files(self) -> dict[str, str]:
        """Config key -> path."""
        paths = {
            "data.path": None if self.format == "random" else self.path,
            "data.tokenizer.path": None if self.tokenizer.repo else self.tokenizer.path,
        }
        return {key: path for key, path in paths.items() if path}

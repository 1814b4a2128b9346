import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from planforge import user_code
from planforge.errors import ConfigError
from planforge.hub import check_revision
from planforge.io.records import plain
from planforge.processing.settings import AudioSettings
from planforge.processing.settings import ImageSettings as ImageSettings

VOCABULARY_CONFIG = "tokenizer_config.json"  # says whether a vocab.txt is lower case


@dataclass(frozen=True)
class TokenizerSettings:
    path: str | None = None
    """A `tokenizer.json` or a BERT `vocab.txt`: in the project, or in `repo` if that is set."""
    repo: str | None = None
    """A repository on the Hugging Face hub."""
    revision: str | None = None
    """The commit of `repo`, in full."""
    max_length: int = 128
    """Longer texts are cut to this many tokens."""
    truncation_side: Literal["right", "left"] = "right"
    """The end of a longer text that is cut off."""
    prefix: str = ""
    """Put before each text, as some embedding models want: `"query: "`."""
    lowercase: bool = False
    """Texts are put in lower case before the tokenizer sees them."""


@dataclass(frozen=True)
class ColumnSettings:
    text: str | None = None
    """Defaults to `text`, `sentence`, `sentence1`, `text_a`, `query`, `question` or `premise`."""
    pair: str | None = None
    """Defaults to `text_pair`, `sentence2`, `text_b`, `passage`, `document` or `hypothesis`."""
    image: str | None = None
    """Defaults to `image`, `image_path`, `path`, `file`, `filename` or `file_name`."""
    audio: str | None = None
    """Defaults to `audio`, `audio_path` or `audio_filepath`, and then to the image's names."""
    label: str | None = None
    """Defaults to `label`, `labels`, `class` or `target`."""
    group: str | None = None
    """Defaults to `group`."""


@dataclass(frozen=True)
class SetSettings:
    calibration: str
    """The samples that ranges and scales come from."""
    selection: str
    """The samples that gate the search."""
    acceptance: str
    """The samples that only the validate stage reads."""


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
    sets: SetSettings | None = None
    """Instead of `path`: a file or folder for each of the three sets."""
    format: Literal["auto", "arrays", "text", "images", "audio", "polygraphy", "random"] = "auto"
    """`auto` goes by the files' endings and the table's columns."""
    loader: str | None = None
    """`package.module:function` that yields the samples. It is given `path`, if that is set."""
    loader_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `loader`."""
    outputs: str | None = None
    """Polygraphy's saved outputs for `path`, as the reference of a model with plugin ops."""
    seed: int = 0
    """Seeds the split into sets, and random data."""
    calibration_samples: int = 128
    """The size of the calibration set, which never takes over a quarter of the samples."""
    mask: str | None = "auto"
    """The input that is 1 on tokens and 0 on padding. `auto`: `attention_mask` or `input_mask`."""
    classes: list[str] = field(default_factory=list)
    """Class names in the model's order, for labels and folders that are not numbers."""
    ignore_labels: bool = False
    """The samples count as unlabelled, as when an image folder's subfolders are no classes."""
    annotations: str | None = None
    """The objects in a folder of images: a COCO `.json`, or the folder of YOLO's `.txt` files."""
    columns: ColumnSettings = field(default_factory=ColumnSettings)
    tokenizer: TokenizerSettings = field(default_factory=TokenizerSettings)
    image: ImageSettings = field(default_factory=ImageSettings)
    audio: AudioSettings = field(default_factory=AudioSettings)
    random: RandomSettings = field(default_factory=RandomSettings)

    def check(self) -> None:
        if not (self.path or self.sets or self.loader or self.format == "random"):
            fix = "name your samples, or set data.format=random for a first try."
            raise ConfigError("data.path", self.path, "no samples are named.", fix)
        if self.sets and (self.path or self.outputs):
            problem = "data.path or data.outputs is set too."
            raise ConfigError("data.sets", plain(self.sets), problem, "set that to null.")
        if self.loader:
            user_code.check("data.loader", self.loader)
        check_revision("data.tokenizer", self.tokenizer.repo, self.tokenizer.revision)
        image = self.image
        if image.size is not None and len(image.size) != 2:
            raise ConfigError(
                "data.image.size", image.size, "it has the wrong length.", "write [H, W]."
            )
        if image.fit in ("scale", "stretch_crop") and image.resize is None:
            problem = f"data.image.fit={image.fit} needs it."
            raise ConfigError("data.image.resize", None, problem, "give the short side.")
        if image.fit == "scale" and image.size:
            problem = "under data.image.fit=scale each image has its own size."
            raise ConfigError("data.image.size", image.size, problem, "remove it.")
        if image.fit != "scale" and image.longest:
            problem = "only data.image.fit=scale reads it."
            raise ConfigError("data.image.longest", image.longest, problem, "remove it.")
        positive: dict[str, Sequence[float]] = {
            "calibration_samples": [self.calibration_samples],
            "tokenizer.max_length": [self.tokenizer.max_length],
            "random.samples": [self.random.samples],
            "image.size": image.size or [1],
            "image.resize": [1 if image.resize is None else image.resize],
            "image.longest": [1 if image.longest is None else image.longest],
            "audio.rate": [self.audio.rate],
            "image.divisor": [image.divisor],
            "image.std": image.std,
        }
        for key, numbers in positive.items():
            if not numbers or min(numbers) <= 0:
                raise ConfigError(f"data.{key}", numbers, "it is not positive.", "use more than 0.")

    def sample_paths(self) -> dict[str, str]:
        """Config key -> path."""
        if self.sets:
            return {f"data.sets.{name}": path for name, path in plain(self.sets).items()}
        return {"data.path": self.path} if self.path and self.format != "random" else {}

    def local_files(self) -> dict[str, str]:
        """Config key -> path."""
        others = {"data.outputs": self.outputs, "data.annotations": self.annotations}
        named = {key: path for key, path in others.items() if path}
        return self.sample_paths() | named | self.tokenizer_files()

    def tokenizer_files(self) -> dict[str, str]:
        """Config key -> path."""
        path = None if self.tokenizer.repo else self.tokenizer.path
        files = {"data.tokenizer.path": path} if path else {}
        if path and path.endswith(".txt"):
            beside = posixpath.join(posixpath.dirname(path), VOCABULARY_CONFIG)
            files["the file beside the vocabulary in data.tokenizer.path"] = beside
        return files

    def scripts(self) -> list[str]:
        """The paths that are Polygraphy scripts."""
        return [path for path in self.sample_paths().values() if path.lower().endswith(".py")]

    def code(self) -> dict[str, str]:
        """Config key -> import path."""
        return {"data.loader": self.loader} if self.loader else {}

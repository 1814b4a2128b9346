"""`processing.json`: how a release turns raw items into inputs, and its outputs into answers."""

from dataclasses import dataclass, field

from planforge.errors import PlanforgeError
from planforge.processing.encoded import Encoder
from planforge.processing.settings import AudioSettings, DetectionSettings, ImageSettings
from planforge.shapes.signature import Signature

PROCESSING_FILE = "processing.json"
TOKENIZER_FILE = "tokenizer.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class TextSteps:
    max_length: int
    prefix: str = ""
    lowercase: bool = False
    truncation_side: str = "right"


@dataclass(frozen=True)
class Preparation:
    """One of the three is set."""

    text: TextSteps | None = None
    image: ImageSettings | None = None
    audio: AudioSettings | None = None
    classes: tuple[str, ...] = ()

    def encoder(self, signature: Signature, tokenizer: str = "") -> Encoder:
        """A deployment has only the libraries of its own kind of item."""
        try:
            if self.text:
                from planforge.processing.texts import TextEncoder

                return TextEncoder(tokenizer, self.text, signature)
            if self.audio:
                from planforge.processing.audio import AudioEncoder

                return AudioEncoder(self.audio, signature)
            from planforge.processing.images import ImageEncoder

            return ImageEncoder(self.image or ImageSettings(), signature)
        except ModuleNotFoundError as error:
            extra = "text" if self.text else "audio" if self.audio else "images"
            raise PlanforgeError(
                f"{error.name} is not installed. Install planforge's `{extra}` extra."
            ) from None


@dataclass(frozen=True)
class Reading:
    """What the outputs mean, as the gate judged them."""

    kind: str  # a key of `answers.READERS`
    output: str
    axis: int | None = None  # from the end
    positions: tuple[int, ...] = ()  # the axes that run over tokens, pixels or detections
    end: str = ""
    names: tuple[str, ...] = ()
    blank: int = 0
    activation: str = "none"
    detection: DetectionSettings = field(default_factory=DetectionSettings)
    are_probabilities: bool = False  # the model ends in a softmax of its own


@dataclass(frozen=True)
class Processing:
    preparation: Preparation
    reading: Reading | None
    stacks: bool  # an item's outputs do not depend on its neighbours or its padding
    mask: str | None
    padded: tuple[str, ...]  # the inputs that are as long as the mask
    sequence_outputs: tuple[str, ...]
    format_version: int = FORMAT_VERSION

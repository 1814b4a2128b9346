"""One raw item as a model's input, with what it takes to map the outputs back onto the item."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from planforge.io.frames import Array, Arrays


@dataclass(frozen=True)
class Placement:
    """Where an image lies in the model's input. Each pair is x, then y."""

    original: tuple[int, int]
    fitted: tuple[int, int]
    step: tuple[float, float]  # the image's pixels for one of the input's
    cropped: tuple[int, int]  # from the left and the top; negative for a letterbox's bars

    def to_input(self, boxes: Array) -> Array:
        moved = boxes / np.tile(self.step, 2) - np.tile(self.cropped, 2)
        return np.asarray(moved.clip(0, np.tile(self.fitted, 2)))

    def to_image(self, boxes: Array) -> Array:
        moved = (boxes + np.tile(self.cropped, 2)) * np.tile(self.step, 2)
        return np.asarray(moved.clip(0, np.tile(self.original, 2)))


@dataclass(frozen=True)
class Tokens:
    texts: tuple[str, ...]  # one, or a pair
    owners: Array  # the text that each token is from, or -1 for a special token
    offsets: Array  # its first character there, and the one after its last
    words: Array  # equal for the tokens of one word
    is_cut: bool = False


@dataclass(frozen=True)
class Encoded:
    feed: Arrays  # a batch of one
    placement: Placement | None = None
    tokens: Callable[[], Tokens] | None = None  # on demand, as few tasks read them
    pad_values: dict[str, int] = field(default_factory=dict)


class Encoder(Protocol):
    def encode(self, item: Any, origin: str) -> Encoded:
        """`origin` names the item in an error."""

    def encode_each(self, items: Iterable[Any]) -> Iterator[Encoded]:
        return (self.encode(item, f"item {index}") for index, item in enumerate(items))


def described(item: Any) -> str:
    if isinstance(item, np.ndarray):
        return f"an array of {item.dtype}{list(item.shape)}"
    return f"of type {type(item).__name__}"

"""The generated batches on which a packed graph is compared with the model."""

import itertools
from collections.abc import Callable

import numpy as np

from planforge.data.formats.synthetic import feed_at
from planforge.io.frames import Array, Arrays
from planforge.shapes.signature import Signature

Texts = Callable[[int, int], Array]  # the masks of about so many texts, at this padded length
_OTHER_SIZE = 2


def feeds(
    signature: Signature, mask: str, inputs: tuple[str, ...], sizes: tuple[int, int], texts: Texts
) -> list[Arrays]:
    """One batch of these `sizes`, or as many as the texts need where the model fixes its own."""
    leading = (zip(s.dims, sizes, strict=False) for s in signature.inputs if s.name in inputs)
    named = dict(itertools.chain(*leading))
    shapes = {
        spec.name: tuple(d if isinstance(d, int) else named.get(d, _OTHER_SIZE) for d in spec.dims)
        for spec in signature.inputs
    }
    batch, length = shapes[mask]
    masks, found = texts(max(batch, sizes[0]), length), []
    for first in range(0, len(masks), batch):
        feed = feed_at(signature.inputs, shapes, {}, seed=sizes[0] + first)
        feed[mask][:] = masks.take(range(first, first + batch), axis=0, mode="wrap")
        found.append(feed)
    return found


def short_texts(count: int, length: int) -> Array:
    """With padding on the right, on the left and in between."""
    masks = np.zeros((count, length), bool)
    for index, row in enumerate(masks):
        tokens = max(length // (2 + index % 3), 2)
        right, left, gaps = slice(tokens), slice(-tokens, None), slice(1, 2 * tokens, 2)
        row[(right, left, gaps, right, slice(None))[index % 5]] = True
    return masks


def long_texts(_: int, length: int) -> Array:
    """A window or a slice acts only on long batches. Any threshold lies between these texts."""
    place = np.arange(length)
    first, last = place == 0, place == length - 1
    return np.stack([first, last, ~last, ~first, place % 5 != 1])

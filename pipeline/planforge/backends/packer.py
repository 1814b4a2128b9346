"""Sharing out a batch's sequences among as few rows as will hold them. It runs on every call."""

import bisect
import functools
from dataclasses import dataclass

import numpy as np

from planforge.errors import PlanforgeError
from planforge.io.frames import Array, Arrays
from planforge.shapes.packing import KEY, PLACES, PLANES, SLOTS, Packing


@dataclass(frozen=True)
class Packer:
    packing: Packing
    few_shapes: bool  # sizes are rounded up, so that each shape can have a CUDA graph

    def length(self, padded: int, longest: int) -> int:
        """The length of the rows for a batch, where the profile allows up to `longest`."""
        if self.packing.one_length:
            return longest
        if not (self.few_shapes and self.packing.extendable):
            return padded
        return min(_rounded_up(padded, bits=3, least_step=16), longest)

    def pack(self, mask: Array, length: int, apart: bool = False) -> Arrays:
        """The engine's mask, slots and places. `length` is at least the mask's own.

        Sequences that are kept `apart` each have a row, which holds nothing of another.
        """
        mask = extended(mask, length)
        keys, batch = mask != 0, len(mask)
        if np.count_nonzero(mask == 1) != np.count_nonzero(keys):
            raise PlanforgeError(
                f"input {self.packing.mask!r} has values other than 0 and 1, so its padding cannot "
                "be left out. Pass 1 on tokens and 0 on padding."
            )
        if not mask.size:
            slots = np.zeros((len(PLANES), batch, length), np.int32)
            return {self.packing.mask: mask, SLOTS: slots, PLACES: slots[0]}
        counts = keys.sum(axis=1)
        if not counts.all():  # a softmax over nothing is NaN, which would spread along its row
            keys[:, 0], counts = keys[:, 0] | (counts == 0), np.maximum(counts, 1)
            mask = mask if self.packing.takes_empty else keys.astype(mask.dtype)
        if self.packing.needs_first and not keys[:, 0].all():
            raise PlanforgeError(
                f"input {self.packing.mask!r} has padding at position 0, which the model's head "
                "reads. Pad on the right, or build with pack_tokens=off."
            )
        present = keys
        if not all(keys[:, position].all() for position in self.packing.kept):
            present = keys.copy()
            present[:, self.packing.kept] = True
            counts = present.sum(axis=1)
        starts, rows = _best_fit([length] * batch if apart else counts.tolist(), length)
        if self.few_shapes:
            rows = min(_rounded_up(rows, bits=4), batch)

        tokens = present.ravel().nonzero()[0]
        places = (starts - counts.cumsum() + counts).repeat(counts) + np.arange(len(tokens))
        # An empty slot repeats a real token, as one under padding might be masked to NaN.
        columns = np.full(rows * length, mask.size + int(keys[0].argmax()))
        columns[places] = tokens
        slots = _planes(batch, length).take(columns, axis=1)
        if apart:
            empty = (slots[KEY] == -1).nonzero()[0]
            own = starts + keys.argmax(axis=1)
            slots[:KEY, empty] = _planes(batch, length)[:KEY, own[empty // length]]
        if present is not keys:
            slots[KEY, places[~keys.ravel()[tokens]]] = -2
        all_places = starts.astype(np.int32).repeat(length)
        all_places[tokens] = places
        return {
            self.packing.mask: mask,
            SLOTS: slots.reshape(-1, rows, length),
            PLACES: all_places.reshape(mask.shape),
        }


def extended(array: Array, length: int) -> Array:
    """With zeros after each sequence. `np.pad` takes ten times as long."""
    if array.shape[1] == length:
        return array
    longer = np.zeros((len(array), length, *array.shape[2:]), array.dtype)
    longer[:, : array.shape[1]] = array
    return longer


def _rounded_up(size: int, bits: int, least_step: int = 1) -> int:
    """To a number with no more significant bits than these."""
    step = max(1 << max(size.bit_length() - bits, 0), least_step)
    return -(-size // step) * step


def _best_fit(counts: list[int], length: int) -> tuple[Array, int]:
    """Where each sequence starts, and how many rows they take. The longest go first."""
    starts, rows = [0] * len(counts), 0
    gaps: list[tuple[int, int]] = []  # each row's free slots and the first of them, least first
    for index in sorted(range(len(counts)), key=counts.__getitem__, reverse=True):
        count = counts[index]
        if (tightest := bisect.bisect_left(gaps, (count, 0))) < len(gaps):
            free, start = gaps.pop(tightest)
        else:
            free, start, rows = length, rows * length, rows + 1
        starts[index] = start
        bisect.insort(gaps, (free - count, start + count))
    return np.array(starts), rows


@functools.lru_cache(maxsize=16)
def _planes(batch: int, length: int) -> Array:
    """A column for each token, then one for each position of the first sequence as a filler."""
    token = np.arange((batch + 1) * length, dtype=np.int32) % (batch * length)
    sequence, position = np.divmod(token, length)
    sequence[-length:] = -1
    return np.stack([token, position, sequence, sequence])

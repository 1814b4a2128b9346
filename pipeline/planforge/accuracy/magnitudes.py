"""Relative errors that an output's large values cannot hide."""

import numpy as np

from planforge import losses
from planforge.io.frames import Array

_STEP = 10  # channels this many times smaller than others are measured without them
_LEAST_VALUES = 16  # with fewer, a channel may be small by chance
_MANY_CHANNELS = 64
_MOST_CHANNELS = 2048  # neighbours on a longer axis are pooled, to bound the memory
_SAMPLES_TO_TELL = 32
_NEGLIGIBLE = 1e-3
_MOST_SPREADS = 30  # an offset counts for no more than this many standard deviations
_SAMPLES_FOR_SPREAD = 8
_ROUNDING = 1e-5  # of an output's size. What varies by less is a constant


def widened(values: Array) -> Array:
    """In float64, with room to be squared."""
    return np.asarray(
        values.clip(-1e100, 1e100) if values.dtype == np.float64 else values, np.float64
    )


def huge_values(expected: Array) -> Array | None:
    """Where the values are that stand far above all others, as those of a mask do."""
    sizes = np.abs(expected)
    if sizes.max(initial=0) < 32:
        return None
    octaves, counts = np.unique(np.frexp(sizes[sizes > 0])[1], return_counts=True)
    for index in np.flatnonzero(octaves > 5):
        if not index and sizes.min() > 0:
            continue
        gap = octaves[index] - (octaves[index - 1] if index else 3)  # beside zeros, from 8,192 on
        # Among a few values, a small gap may be chance.
        if gap > 10 or (gap > 3 and counts[:index].sum() > 3):
            return np.asarray(sizes >= 2.0 ** (octaves[index] - 1))
    return None


def cosine_loss(actual: Array, expected: Array) -> float:
    loss, huge = losses.cosine(actual, expected), huge_values(expected)
    return loss if huge is None else max(loss, losses.cosine(actual[~huge], expected[~huge]))


def against_typical(errors: Array, scales: Array, least: float = 1e-12) -> Array:
    """A sample whose reference is near zero is measured against a typical one."""
    return np.asarray(errors / np.maximum(scales, max(float(np.median(scales)), least)))


class Spread:
    """How far an output strays from its mean over the set, for each channel of its last axis."""

    def __init__(self) -> None:
        self._sums = np.zeros((3, 0))  # of ones, values and squares
        self._samples, self._are_scores = 0, True

    def add(self, expected: Array, counted: Array) -> None:
        """`expected` is zero where it does not count."""
        terms = (np.atleast_1d(term) for term in (counted, expected, np.square(expected)))
        sums = np.array([term.sum(tuple(range(term.ndim - 1))) for term in terms], np.float64)
        if self._samples and sums.shape != self._sums.shape:  # that axis holds no channels
            sums, self._sums = (each.sum(1, keepdims=True) for each in (sums, self._sums))
        self._sums = self._sums + sums if self._samples else sums
        self._samples += 1
        self._are_scores = self._are_scores and not ((expected < 0) | (expected > 1)).any()

    def largest_scale(self) -> float:
        """Without it, an engine that gives 300 for every input would pass for 300 +- 1."""
        counts, sums, squares = self._sums
        strayed = (squares - sums**2 / np.maximum(counts, 1)).sum()
        is_known = self._samples >= _SAMPLES_FOR_SPREAD and strayed > _ROUNDING**2 * squares.sum()
        if self._are_scores or not is_known:  # scores may all lie near 1, and be no worse for it
            return np.inf
        return float(_MOST_SPREADS * np.sqrt(strayed / counts.sum()))


class RelativeErrors:
    """Each sample's error over its reference, as root mean squares, in its worst part.

    The parts are the whole, the whole without huge values, and the channels of any axis that are
    much smaller than the others throughout the set, as scores are beside boxes.
    """

    def __init__(self) -> None:
        self._rows: list[tuple[float, float, float]] = []
        self._spread = Spread()
        self._shape: tuple[int, ...] = ()
        self._sums: dict[int, list[Array]] = {}  # for each axis of a fixed size, by sample

    def add(self, actual: Array, expected: Array, counted: Array) -> None:
        if not counted.all():
            actual, expected = actual * counted, expected * counted
        huge, of_huge = huge_values(expected), 0.0
        if huge is not None:
            of_huge, counted = losses.relative_error(actual[huge], expected[huge]), counted & ~huge
            actual, expected = actual * counted, expected * counted
        squares, count = (np.square(actual - expected), np.square(expected)), max(counted.sum(), 1)
        error, scale = (float(np.sqrt(part.sum() / count)) for part in squares)
        self._spread.add(expected, counted)
        if not self._rows:
            self._shape, self._sums = expected.shape, {axis: [] for axis in range(expected.ndim)}
        self._rows.append((error, scale or float(huge is not None), of_huge))
        for axis in list(self._sums):
            if expected.shape[axis : axis + 1] != self._shape[axis : axis + 1]:
                del self._sums[axis]
        if self._sums:
            terms = (*squares, counted, expected != 0, (expected < 0) | (expected > 1))
            for axis, sums in self._sums.items():
                sums.append(_by_channel(terms, axis))
        if len(self._rows) == _SAMPLES_TO_TELL:  # most outputs have no small channels
            self._sums = {axis: sums for axis, sums in self._sums.items() if _small_parts(sums)}

    @property
    def typical_scale(self) -> float:
        return float(np.median([scale for _, scale, _ in self._rows] or [0]))

    def values(self, least_scale: float = 0.0) -> Array:
        errors, scales, of_huge = np.array(self._rows).T
        parts = [part for sums in self._sums.values() for part in _small_parts(sums)]
        parts.append(errors / self._spread.largest_scale())
        whole = against_typical(errors, scales, max(least_scale, 1e-12))
        return np.asarray(np.max([whole, of_huge, *parts], axis=0))


def _by_channel(terms: tuple[Array, ...], axis: int) -> Array:
    others = tuple(other for other in range(terms[0].ndim) if other != axis)
    sums = np.array([term.sum(others) for term in terms], np.float64)
    if sums.shape[1] > _MOST_CHANNELS:
        sums = np.add.reduceat(sums, np.arange(_MOST_CHANNELS) * sums.shape[1] // _MOST_CHANNELS, 1)
    return np.asarray(sums.clip(max=1e38), np.float32)


def _small_parts(by_sample: list[Array]) -> list[Array]:
    """For each step down in scale, the samples' relative errors in the channels below it."""
    sums, found = np.stack(by_sample, 1), []
    _, squares, counts, nonzero, unlike_scores = sums.sum(1, dtype=np.float64)
    if not unlike_scores.any():  # probabilities: the small ones are meant to count for little
        return []
    scales = np.sqrt(squares / np.maximum(counts, 1))
    # A channel that is mostly zero, as behind a ReLU, has the rounding errors of the large ones.
    steady = nonzero >= max(_LEAST_VALUES, nonzero[scales.argmax()] / 2)
    top = scales.max()
    least = _NEGLIGIBLE * min(top, 1)
    while top > least and (small := steady & (scales < top / _STEP)).any():
        top = scales[small].max()
        if _is_a_tail(scales[steady], top):
            continue
        error, square, count = sums[:3, :, small].sum(2, dtype=np.float64)
        own = np.sqrt(square / np.maximum(count, 1))
        if not unlike_scores[small].any():  # a sigmoid's tail magnifies the rounding of its input
            own = np.maximum(own, np.minimum(3 * own, 0.1))
        found.append(against_typical(np.sqrt(error / np.maximum(count, 1)), own, least))
    return found


def _is_a_tail(scales: Array, top: float) -> bool:
    """Whether the channels up to `top` are only the last few of many that blend into each other.

    An embedding has such channels. They share the others' rounding, and vary from set to set.
    """
    few, near = (scales <= top).sum(), ((scales > top) & (scales < 2 * top)).sum()
    return bool(len(scales) >= _MANY_CHANNELS and few < len(scales) / 10 and near > few)

"""Real samples made into a valid input of other sizes."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from planforge.data.batches import counts, mask_patterns
from planforge.data.batches.batching import pad, with_expected
from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from planforge.graph.reference import Reference, ReferenceFailed
from planforge.io.frames import Array, Arrays
from planforge.shapes.dimensions import Dimensions, Point, shapes_and_values
from planforge.shapes.signature import Shape
from planforge.shapes.ties import Accepts

STUDIED = 32  # how many samples show what each input is


def derive(
    samples: Iterable[Sample],
    shapes: dict[str, Shape],
    values: dict[str, Shape],
    layout: Layout,
    origin: str,
    guess: bool = False,
) -> Sample:
    """With `guess`, an input that only may hold positions or lengths is treated as if it did."""
    size = max(next((s[0] for name, s in shapes.items() if s and name not in values), 1), 1)
    studied = list(itertools.islice(samples, STUDIED))
    # An empty cache has nothing to fill a longer one with.
    whole = (s for s in samples if all(array.size for array in s.feed.values()))
    donors = list(_enough(whole, size)) or studied[:1]
    parts = [_at_length(s, shapes, layout, stretch=s is donors[0]) for s in donors]
    feeds = [sample.feed for sample in studied]
    shapes = {name: shapes.get(name, ()) for name in parts[0]}
    feed = {}
    for name, shape in shapes.items():
        if name in values:
            feed[name] = np.array(values[name], parts[0][name].dtype).reshape(shape)
        elif name == layout.mask:
            feed[name] = _joined([part[name] for part in parts], shape)
        else:
            feed[name] = _input(name, donors, parts, feeds, shapes, guess)
    if layout.mask:
        feed |= _token_counts(layout.mask, feed, feeds, shapes.keys() - values.keys())
    return Sample(feed, tuple(Row(f"{origin}, row {index}") for index in range(size)))


def with_reference(
    samples: Iterable[Sample],
    shapes: dict[str, Shape],
    values: dict[str, Shape],
    layout: Layout,
    origin: str,
    reference: Reference,
) -> Sample:
    """A derived batch with its outputs. The model settles whether a guess was right."""

    def attempt(guess: bool) -> Sample:
        batch = derive(samples, shapes, values, layout, origin, guess)
        return with_expected(batch, reference)

    try:
        return attempt(guess=True)
    except ReferenceFailed:
        return attempt(guess=False)


def trials(
    samples: Sequence[Sample], dimensions: Dimensions, layout: Layout, reference: Reference
) -> Accepts:
    """Tells whether the model runs at some sizes, and gives outputs like those of a sample."""

    def form(outputs: Arrays) -> list[tuple[int, bool]]:
        return [
            (array.ndim, bool(array.size and np.isnan(array).all())) for array in outputs.values()
        ]

    usual = form(with_expected(Sample(samples[0].feed, samples[0].rows), reference).expected)

    @functools.cache
    def accepts(point: Point) -> bool:
        shapes, values = shapes_and_values(dimensions.sizes(point))
        if any(size < 0 for shape in shapes.values() for size in shape):
            return False
        try:
            batch = with_reference(samples, shapes, values, layout, "a trial", reference)
        except ReferenceFailed:
            return False
        return form(batch.expected) == usual

    return accepts


def _enough(samples: Iterable[Sample], rows: int) -> Iterator[Sample]:
    for sample in samples:
        yield sample
        rows -= min((len(array) for array in sample.feed.values() if array.ndim), default=1)
        if rows <= 0:
            return


def _input(
    name: str,
    donors: Sequence[Sample],
    parts: Sequence[Arrays],
    feeds: Sequence[Arrays],
    shapes: dict[str, Shape],
    guess: bool,
) -> Array:
    """`parts` are the `donors` at the mask's length, and `feeds` the samples to learn from."""
    arrays, shape = [part[name] for part in parts], shapes[name]
    if (counting := counts.positions(name, feeds, shapes)) and (guess or counting.certain):
        return counting.fill(_joined(arrays, shape), shapes)
    if arrays[0].size and (marks := mask_patterns.pattern([feed[name] for feed in feeds])):
        if not marks.has_rows_first:
            return marks.completed(marks.stretched(arrays[0], shape))
        rows = [marks.stretched(array, (len(array), *shape[1:])) for array in arrays]
        return marks.completed(_joined(rows, shape))
    if bound := counts.bounded(name, feeds, shapes):
        one_a_row = all(size == 1 for size in shape[1:])
        limit = bound.limit.at(shapes)
        if bound.certain or (guess and one_a_row):
            scaled = [bound.scaled(a, d.feed, shapes) for a, d in zip(arrays, donors, strict=True)]
            joined = _joined(scaled, shape)
            # Cropping may have dropped the longest row.
            if one_a_row and joined.size:
                joined.flat[0] = limit
            return joined
        if not guess:
            joined = _joined(arrays, shape)
            return np.asarray(np.minimum(joined.astype(np.int64), limit), joined.dtype)
    return _joined(arrays, shape)


def _token_counts(mask: str, feed: Arrays, feeds: Sequence[Arrays], names: set[str]) -> Arrays:
    """The inputs that tell each row's number of tokens, as the new mask has them."""

    def tokens(one: Arrays) -> Array:
        return np.asarray(np.count_nonzero(one[mask], axis=1))

    return {
        name: tokens(feed).astype(feed[name].dtype).reshape(feed[name].shape)
        for name in names - {mask}
        if feed[name].size == len(feed[mask])
        and all(np.array_equal(one[name].reshape(-1), tokens(one)) for one in feeds)
    }


def _at_length(sample: Sample, shapes: dict[str, Shape], layout: Layout, stretch: bool) -> Arrays:
    """Real tokens first, then padding. To `stretch` repeats the first row to the full length."""
    feed = dict(sample.feed)
    if layout.mask:
        length = shapes[layout.mask][1]
        kept = [np.flatnonzero(row) for row in sample.feed[layout.mask]]
        if stretch and kept and kept[0].size:
            kept[0] = np.resize(kept[0], max(length, kept[0].size))
        # As a tokenizer cuts: without its closing token, a text is nonsense to the model.
        kept = [np.r_[k[: length - 1], k[-1]] if len(k) > length > 1 else k[:length] for k in kept]
        for name in layout.padded:
            value = sample.pad_values.get(name, 0)
            rows = (row[k][None] for row, k in zip(sample.feed[name], kept, strict=True))
            feed[name] = np.concatenate([pad(row, length, value) for row in rows])
    return feed


def _joined(arrays: Sequence[Array], shape: Shape) -> Array:
    if not shape:
        return arrays[0].copy()
    rows = [_resize(array[: shape[0]], (min(len(array), shape[0]), *shape[1:])) for array in arrays]
    return _resize(np.concatenate(rows), shape)


def _resize(array: Array, shape: Shape) -> Array:
    """Crops or repeats along each axis, so tensors that share a dimension stay aligned."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        if array.shape[axis] != size:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array

"""Inputs at a profile's min, opt and max, derived from real samples."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from planforge.data.batches.batching import pad, stack, stack_key, with_expected
from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from planforge.errors import ConfigError
from planforge.graph.reference import Reference, ReferenceFailed
from planforge.io.frames import Array, Arrays
from planforge.shapes.profile import CORNERS, Profile
from planforge.shapes.signature import Shape


def corners(
    samples: Iterable[Sample], profiles: Sequence[Profile], layout: Layout, reference: Reference
) -> Iterator[tuple[str, Sample]]:
    """Each distinct corner's name, and a batch with its reference outputs."""
    for profile in profiles:
        seen = set()
        for corner in CORNERS:
            shapes = {name: sizes.corner(corner) for name, sizes in profile.shapes.items()}
            values = {name: sizes.corner(corner) for name, sizes in profile.values.items()}
            if (point := (*shapes.values(), *values.values())) in seen:
                continue
            seen.add(point)
            name = f"{profile.name}.{corner}"
            if not reference.exists:
                if batch := _stack_saved(samples, profile, corner, layout):
                    yield f"{name} batch size", batch
                continue
            batch = derive(samples, shapes, values, layout, f"profile {name}")
            try:
                yield name, with_expected(batch, reference)
            except ReferenceFailed as error:
                written = {tensor: list(sizes) for tensor, sizes in (shapes | values).items()}
                fix = f"change the profile's {corner}, or export a model that supports it."
                raise ConfigError(
                    f"profile.{profile.name} at {corner}", written, str(error), fix
                ) from None


def _stack_saved(
    samples: Iterable[Sample], profile: Profile, corner: str, layout: Layout
) -> Sample | None:
    """With saved outputs only, the batch size is all that can be varied."""
    first = next(iter(samples))
    size = profile.shapes[first.batched[0]].corner(corner)[0] if first.batched else 0
    alike = (s for s in samples if stack_key(s, layout) == stack_key(first, layout))
    batch = stack(list(itertools.islice(alike, size)), layout, size) if size else first
    return batch if size and batch.expected and not profile.misfit(batch.feed) else None


def derive(
    samples: Iterable[Sample],
    shapes: dict[str, Shape],
    values: dict[str, Shape],
    layout: Layout,
    origin: str,
) -> Sample:
    stacked = {name: shape for name, shape in shapes.items() if shape and name not in values}
    size = next((shape[0] for shape in stacked.values()), 1)
    chosen = list(itertools.islice(samples, max(size, 1)))
    parts = [_at_length(s, shapes, layout, stretch=s is chosen[0]) for s in chosen]
    feed = dict(parts[0])
    for name, shape in stacked.items():
        rows = [_resize(part[name], (len(part[name]), *shape[1:])) for part in parts]
        feed[name] = _resize(np.concatenate(rows), shape)
    for name, numbers in values.items():
        feed[name] = np.array(numbers, feed[name].dtype).reshape(shapes[name])
    return Sample(feed, tuple(Row(f"{origin}, row {index}") for index in range(max(size, 1))))


def _at_length(sample: Sample, shapes: dict[str, Shape], layout: Layout, stretch: bool) -> Arrays:
    """Real tokens first, then padding. A stretched sample repeats its tokens to the full length."""
    feed = dict(sample.feed)
    if layout.mask:
        length = shapes[layout.mask][1]
        kept = [np.flatnonzero(row) for row in sample.feed[layout.mask]]
        kept = [np.resize(k, length) if stretch and k.size else k[:length] for k in kept]
        for name in layout.padded:
            value = sample.pad_values.get(name, 0)
            rows = (row[k][None] for row, k in zip(sample.feed[name], kept, strict=True))
            feed[name] = np.concatenate([pad(row, length, value) for row in rows])
    return feed


def _resize(array: Array, shape: Shape) -> Array:
    """Crops or repeats along each axis, so tensors that share a dimension stay aligned."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        if array.shape[axis] != size:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array

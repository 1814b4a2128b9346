"""Samples stacked and padded into the batches that an engine's profiles admit."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.errors import PlanforgeError
from planforge.graph.reference import Reference
from planforge.io.frames import Array, Arrays
from planforge.shapes.profile import Profile


def pad(array: Array, length: int, value: int = 0) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[1] = (0, length - array.shape[1])
    return np.pad(array, widths, constant_values=value) if widths[1][1] else array


def stack_key(sample: Sample, layout: Layout) -> Hashable:
    """Equal for samples that can share a batch."""
    return tuple(
        (array.shape[2:] if name in layout.padded else array.shape)
        if name in sample.batched
        else (array.shape, array.tobytes())
        for name, array in sample.feed.items()
    )


def stack(samples: Sequence[Sample], layout: Layout, size: int = 0, length: int = 0) -> Sample:
    """One batch of at least `size` rows and `length` tokens. Repeated rows fill it, unscored.

    It has expected outputs if the stored ones hold for it.
    """
    first = samples[0]
    members = list(itertools.islice(itertools.cycle(samples), max(size, len(samples))))
    if layout.mask:
        length = max(length, *(sample.feed[layout.mask].shape[1] for sample in samples))
    if len(members) == 1 and (not layout.mask or first.feed[layout.mask].shape[1] == length):
        return first

    def join(arrays: list[Array], padded: bool, value: int = 0) -> Array:
        return np.concatenate([pad(a, length, value) if padded else a for a in arrays])

    feed = dict(first.feed)
    for name in first.batched or layout.padded:
        arrays = [member.feed[name] for member in members]
        feed[name] = join(arrays, name in layout.padded, first.pad_values.get(name, 0))
    expected: Arrays = {}
    are_stale = layout.may_read_padding and any(
        member.feed[str(layout.mask)].shape[1] < length for member in members
    )
    for name in first.expected if layout.composable and not are_stale else ():
        arrays, padded = [m.expected[name] for m in members], name in layout.sequence_outputs
        if not arrays[0].ndim or len({a.shape[2 if padded else 0 :] for a in arrays}) > 1:
            expected.clear()
            break
        expected[name] = join(arrays, padded)
    rows = tuple(row for sample in samples for row in sample.rows)
    return Sample(feed, rows, (), expected, first.pad_values)


def with_expected(batch: Sample, reference: Reference) -> Sample:
    if batch.expected:
        return batch
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in batch.feed.items())
    expected = reference.run(batch.feed, f"{batch.origin} ({shapes})")
    return Sample(batch.feed, batch.rows, (), expected, batch.pad_values)


def _fit(samples: Sequence[Sample], profile: Profile, layout: Layout, corner: str) -> Sample:
    """`samples` grown to the batch size at `corner`, and to the shortest length allowed."""
    first = samples[0]
    size = profile.shapes[first.batched[0]].corner(corner)[0] if first.batched else 0
    length = profile.shapes[layout.mask].min[1] if layout.mask else 0
    return stack(samples, layout, size, length)


def _at_least(sample: Sample, profile: Profile, layout: Layout) -> Arrays:
    """The shapes that `_fit` would give at `min`, without copying the sample for each row."""
    length = profile.shapes[layout.mask].min[1] if layout.mask else 0
    feed = stack([Sample(sample.feed, sample.rows, sample.batched)], layout, 0, length).feed
    size = max(profile.shapes[sample.batched[0]].min[0], 1) if sample.batched else 0
    return feed | {n: np.broadcast_to(feed[n], (size, *feed[n].shape[1:])) for n in sample.batched}


def batches(
    samples: Iterable[Sample], profiles: Sequence[Profile], layout: Layout, full: bool = False
) -> Iterator[Sample]:
    """Batches of each profile's `opt` size, the profiles taking turns.

    The last ones are smaller, unless they must be `full`.
    """
    waiting: dict[Hashable, tuple[Profile, list[Sample]]] = {}
    turns = itertools.count()
    for sample in samples:
        misfits = [p.misfit(_at_least(sample, p, layout)) for p in profiles]
        fitting = [p for p, misfit in zip(profiles, misfits, strict=True) if misfit is None]
        if not fitting:
            raise PlanforgeError(
                f"{sample.origin} fits no profile: {'. '.join(map(str, misfits))}.\n"
                "Fix: widen that range under `profile`, or change the sample's size in `data`."
            )
        key = (stack_key(sample, layout), tuple(profile.name for profile in fitting))
        if key not in waiting:
            waiting[key] = (fitting[next(turns) % len(fitting)], [])
        profile, members = waiting[key]
        members.append(sample)
        if not sample.batched or len(members) >= profile.shapes[sample.batched[0]].opt[0]:
            yield _fit(waiting.pop(key)[1], profile, layout, "min")
        elif len(waiting) > 64:  # samples of many shapes must not pile up in memory
            profile, members = waiting.pop(next(iter(waiting)))
            yield _fit(members, profile, layout, "opt" if full else "min")
    for profile, members in waiting.values():
        yield _fit(members, profile, layout, "opt" if full else "min")

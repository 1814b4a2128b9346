"""Inputs at a profile's min, opt and max, and at mixes of them, derived from real samples."""

import contextlib
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from planforge import progress
from planforge.data.batches import resizing
from planforge.data.batches.batching import stack, stack_key
from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.errors import ConfigError
from planforge.graph.reference import Reference, ReferenceFailed
from planforge.shapes import ties
from planforge.shapes.dimensions import (
    Dimensions,
    Sizes,
    Slot,
    shapes_and_values,
    sizes_in,
    sizes_of,
)
from planforge.shapes.profile import CORNERS, Profile


def corners(
    samples: Iterable[Sample], profiles: Sequence[Profile], layout: Layout, reference: Reference
) -> Iterator[tuple[str, Sample]]:
    """Each distinct corner's name, and a batch with its reference outputs."""
    for profile in profiles:
        own = _Corners(samples, profile, layout, reference)
        for corner in own.distinct():
            name = f"{profile.name}.{corner}"
            if reference.exists:
                for index, batch in enumerate(own.batches(corner), 1):
                    yield name if index == 1 else f"{name} {index}", batch
            elif saved := _stack_saved(samples, profile, corner, layout):
                yield f"{name} batch size", saved
        if reference.exists:
            for index, batch in enumerate(own.crossed(), 1):
                yield f"{profile.name}.crossed {index}", batch
            for switch, batch in own.switched():
                yield f"{profile.name}.switched {switch}", batch


class _Corners:
    def __init__(
        self, samples: Iterable[Sample], profile: Profile, layout: Layout, reference: Reference
    ) -> None:
        self._samples, self._profile = samples, profile
        self._layout, self._reference = layout, reference
        self._sizes = {
            corner: sizes_of(
                {name: sizes.corner(corner) for name, sizes in profile.shapes.items()},
                {name: sizes.corner(corner) for name, sizes in profile.values.items()},
            )
            for corner in CORNERS
        }

    def distinct(self) -> list[str]:
        sizes = list(self._sizes.values())
        return [c for index, c in enumerate(CORNERS) if sizes[index] not in sizes[:index]]

    def batches(self, corner: str) -> list[Sample]:
        """The corner itself or, if that breaks a rule of the sizes, the points nearest to it."""
        try:
            return [self._batch(self._sizes[corner], corner)]
        except ReferenceFailed as error:
            failure = error
        dimensions, rules = self._dimensions, self._rules
        wanted, low, high = (dimensions.point(self._sizes[c]) for c in (corner, "min", "max"))
        try:
            points = rules.nearest(wanted, low, high)
            if points:
                return [self._batch(dimensions.sizes(point), corner) for point in points]
        except ReferenceFailed as error:
            failure = error
        shapes, values = shapes_and_values(self._sizes[corner])
        written = {tensor: list(sizes) for tensor, sizes in (shapes | values).items()}
        fix = f"change the profile's {corner}, or export a model that supports it."
        raise ConfigError(f"profile.{self._profile.name} at {corner}", written, str(failure), fix)

    def crossed(self) -> Iterator[Sample]:
        """Each size at its max beside the others' min, such as a long text with a short query.

        The batch stays at its min. The model need not take these, as no profile names them.
        """
        dimensions = self._dimensions
        low, high = (dimensions.point(self._sizes[corner]) for corner in ("min", "max"))
        free = [
            dim
            for dim, slots in enumerate(dimensions.slots)
            if low[dim] < high[dim] and all(slot.index or slot.is_value for slot in slots)
        ]
        done = {dimensions.point(sizes) for sizes in self._sizes.values()}
        for dim in free if len(free) > 1 else ():
            wanted = (*low[:dim], high[dim], *low[dim + 1 :])
            for point in sorted(set(self._rules.nearest(wanted, low, high)) - done):
                done.add(point)
                with contextlib.suppress(ReferenceFailed):
                    yield self._batch(dimensions.sizes(point), "crossed")

    def switched(self) -> Iterator[tuple[str, Sample]]:
        """A flag that every sample leaves alike, set the other way."""
        for name in _idle_flags(self._samples, self._profile):
            usual = self.batches("opt")[0]
            flag = np.asarray(usual.feed[name] == 0, usual.feed[name].dtype)
            with contextlib.suppress(ReferenceFailed):
                outputs = self._reference.run(feed := usual.feed | {name: flag}, usual.origin)
                if all(np.isfinite(array).all() for array in outputs.values()):
                    yield name, replace(usual, feed=feed, expected=outputs)

    def _batch(self, sizes: Sizes, corner: str) -> Sample:
        shapes, values = shapes_and_values(sizes)
        origin = f"profile {self._profile.name}.{corner}"
        seconds = self._reference.seconds_for(sum(map(math.prod, shapes.values())))
        with progress.step(f"computing FP32's outputs at {origin}", seconds=seconds):
            return resizing.with_reference(
                self._samples, shapes, values, self._layout, origin, self._reference
            )

    @functools.cached_property
    def _dimensions(self) -> Dimensions:
        seen = [sizes_in(sample.feed, self._profile.values) for sample in self._samples]

        def kind(slot: Slot) -> Hashable | None:
            ends = tuple(sizes[slot] for sizes in self._sizes.values())
            return ends if len({*ends, *(sizes[slot] for sizes in seen)}) > 1 else None

        return Dimensions(seen, kind)

    @functools.cached_property
    def _rules(self) -> ties.Rules:
        dimensions = self._dimensions
        studied = list(itertools.islice(self._samples, resizing.STUDIED))
        accepts = resizing.trials(studied, dimensions, self._layout, self._reference)
        return ties.learn(dimensions.seen, accepts)


def _idle_flags(samples: Iterable[Sample], profile: Profile) -> list[str]:
    """The inputs with one whole number for a row, which is always 0 or always 1."""
    seen: dict[str, set[int]] = {
        name: set()
        for name, sizes in profile.shapes.items()
        if math.prod(sizes.max[1:]) == 1 and name not in profile.values
    }
    for sample in samples if seen else ():
        for name, values in seen.items():
            array = sample.feed[name]
            is_flag = array.dtype.kind in "biu" and array.size <= len(sample.rows)
            values.update(np.unique(array).tolist() if is_flag else [-1])
    return [name for name, values in seen.items() if values in ({0}, {1})]


def _stack_saved(
    samples: Iterable[Sample], profile: Profile, corner: str, layout: Layout
) -> Sample | None:
    """With saved outputs only, the batch size is all that can be varied."""
    first = next(iter(samples))
    size = profile.shapes[first.batched[0]].corner(corner)[0] if first.batched else 0
    alike = (s for s in samples if stack_key(s, layout) == stack_key(first, layout))
    batch = stack(list(itertools.islice(alike, size)), layout, size) if size else first
    return batch if size and batch.expected and not profile.misfit(batch.feed) else None

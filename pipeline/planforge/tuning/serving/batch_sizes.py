"""The batch sizes that one engine can be served at, and real samples in batches of each."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from planforge.data.batches import batching
from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.errors import PlanforgeError
from planforge.io.frames import Arrays
from planforge.shapes.profile import Profile


def steps(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on."""
    every = (factor << power for power in range(most.bit_length()) for factor in (1, 3))
    return sorted(step for step in every if step <= most)


def rows(feed: Arrays) -> int:
    return next((len(array) for array in feed.values() if array.ndim), 1)


@dataclass(frozen=True)
class Batcher:
    samples: Iterable[Sample]  # they can be read many times
    profiles: Sequence[Profile]
    layout: Layout

    @property
    def _stacked(self) -> tuple[str, ...]:
        return next(iter(self.samples)).batched

    def sizes(self) -> list[int]:
        """Those at which every sample fits a profile. Ready batches have the size they have."""
        if not (stacked := self._stacked):
            return [max(rows(sample.feed) for sample in self.samples)]
        ranges = [profile.shapes[stacked[0]] for profile in self.profiles]
        named = {size[0] for one in ranges for size in (one.min, one.opt, one.max)}
        fits = {tuple(profile.name for profile in self.profiles): True}
        found = []
        for size in sorted({*steps(max(named)), *named} - {0}):
            if (names := tuple(profile.name for profile in self._at(size))) not in fits:
                fits[names] = bool(names) and self._all_fit(size)
            found += [size] * fits[names]
        if not found:
            raise PlanforgeError(
                "samples_per_second needs a batch size at which every sample fits a profile, and "
                "there is none.\nFix: let the profiles share a batch size."
            )
        return found

    def _all_fit(self, size: int) -> bool:
        try:
            return all(True for _ in self.batches(size))
        except PlanforgeError:
            return False

    def _at(self, size: int) -> list[Profile]:
        """The profiles that hold this batch size, with it as their `opt`."""
        found, stacked = [], self._stacked
        for profile in self.profiles:
            own = {name: profile.shapes[name] for name in stacked}
            if all(one.min[0] <= size <= one.max[0] for one in own.values()):
                moved = {n: replace(one, opt=(size, *one.opt[1:])) for n, one in own.items()}
                found.append(replace(profile, shapes=profile.shapes | moved))
        return found

    def batches(self, size: int, skip: int = 0) -> Iterator[Sample]:
        """All are full, and the rows that fill one are scored too. `skip` samples come last."""
        samples = itertools.chain(
            itertools.islice(self.samples, skip, None), itertools.islice(self.samples, skip)
        )
        is_stacked = bool(self._stacked)
        for batch in batching.batches(samples, self._at(size), self.layout, full=True):
            scored = tuple(itertools.islice(itertools.cycle(batch.rows), size))
            yield replace(batch, rows=scored) if is_stacked else batch

    def feeds(self, size: int, most: int) -> list[Arrays]:
        """To be timed. One is enough where all have the same shapes."""
        ranges = [one for profile in self.profiles for one in profile.shapes.values()]
        is_fixed = len(self.profiles) == 1 and all(r.min[1:] == r.max[1:] for r in ranges)
        count = 1 if is_fixed and self._stacked else most
        batches = batching.batches(self.samples, self._at(size), self.layout, full=True)
        first = list(itertools.islice(batches, count))
        # A few samples that are repeated to fill a batch have too little padding.
        whole = [batch for batch in first if len(batch.rows) == size or not self._stacked]
        return [batch.feed for batch in whole or first]

"""A packed graph's results beside the model's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from planforge.backends.packer import Packer, extended
from planforge.io.frames import Array, Arrays
from planforge.rewrites.packing.head_trace import Difference, HeadTrace
from planforge.shapes.packing import Packing

Run = Callable[[Arrays], Arrays]
Case = tuple[Arrays, Arrays]  # a feed, and the model's own tensors
Rows = Callable[[Array], Array]  # which to compare, given where the tokens are
_TOLERANCE = 1e-4  # of a tensor's largest value
_MASKED = -1e3  # before a softmax or a maximum, all values under this mean the same


def _all_rows(real: Array) -> Array:
    return np.ones(len(real), bool)


@dataclass(frozen=True)
class Comparison:
    run: Run  # the packed graph, which also returns the tensors that `trace` compares
    outputs: tuple[str, ...]
    per_token: frozenset[str]  # the tensors that start with [batch, sequence]
    trace: HeadTrace

    def differing(
        self, packing: Packing, cases: Sequence[Case], length: int = 0, rows: Rows = _all_rows
    ) -> str | None:
        """The first such output, when the cases are padded to at least `length`."""
        seen: dict[str, Difference] = {}
        for case in cases:
            for name, own in self._differences(packing, case, length, rows).items():
                seen[name] = max(seen.get(name, own), own)
        possible = self.trace.differences(seen, self.per_token)
        return next((n for n in self.outputs if possible[n] > (n in self.per_token)), None)

    def takes_empty(self, packing: Packing, case: Case) -> bool:
        """Whether a row without tokens harms no other, and comes out right in some output.

        It does where masked pooling makes it zero.
        """
        packing = replace(packing, takes_empty=True, needs_first=False)
        if self.differing(packing, [case], rows=lambda real: np.any(real, axis=1)):
            return False
        of_empty = self._differences(packing, case, 0, lambda real: ~np.any(real, axis=1))
        return not all(of_empty[name] for name in self.outputs)

    def _differences(
        self, packing: Packing, case: Case, length: int, rows: Rows
    ) -> dict[str, Difference]:
        feed, wanted = case
        real = feed[packing.mask] != 0
        length = max(length, real.shape[1])
        longer = {name: extended(feed[name], length) for name in packing.inputs}
        found = self.run(feed | longer | Packer(packing, False).pack(feed[packing.mask], length))
        return {n: self._difference(n, found[n], wanted[n], real, rows(real)) for n in wanted}

    def _difference(
        self, name: str, ours: Array, theirs: Array, real: Array, rows: Array
    ) -> Difference:
        if name not in self.outputs and theirs.dtype.kind == "f":
            ours, theirs = np.maximum(ours, _MASKED), np.maximum(theirs, _MASKED)
        if name in self.per_token:
            ours = ours[:, : real.shape[1]]
        if ours.shape != theirs.shape:
            return Difference.ANYWHERE
        if theirs.shape[:1] == rows.shape:
            ours, theirs, real = ours[rows], theirs[rows], real[rows]
        if name in self.per_token and not _same(ours[real], theirs[real]):
            return Difference.ANYWHERE
        if _same(ours, theirs):
            return Difference.NONE
        return Difference.ON_PADDING if name in self.per_token else Difference.ANYWHERE


def _same(ours: Array, theirs: Array) -> bool:
    if theirs.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    sizes = np.abs(theirs[np.isfinite(theirs)])
    # A value that only marks something as masked must not set the scale for the others.
    scale = sizes[sizes < 1e4].max(initial=0)
    return np.allclose(ours, theirs, rtol=_TOLERANCE, atol=_TOLERANCE * scale)

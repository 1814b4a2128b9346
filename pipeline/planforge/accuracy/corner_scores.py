"""The corners that a search checks, so that it repairs a route which validation would reject."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from planforge.accuracy.gate import Gate
from planforge.accuracy.score import Score
from planforge.data.sample import Sample
from planforge.io.frames import Arrays
from planforge.runtime.manifest import GateResult

CornerScores = dict[str, tuple[Score, ...]]
_SHARE = 0.25  # of the samples' size, which is about what a corner adds to a trial's check
_DOUBT = 1.5  # times a drift's limit


def size_of(batch: Sample) -> int:
    return sum(array.size for array in batch.feed.values())


def small(corners: Iterable[tuple[str, Sample]], samples_size: int) -> dict[str, Sample]:
    """The others are left to validation."""
    return {name: batch for name, batch in corners if size_of(batch) <= _SHARE * samples_size}


def measure(
    gate: Gate,
    scores: Sequence[Score],
    corners: Mapping[str, Sample],
    run: Callable[[Arrays], Arrays],
) -> CornerScores:
    """`scores` are the same engine's, on real samples."""
    if any(score.value is None for score in scores):
        return {}
    derived = gate.for_corners(scores)
    return {name: tuple(derived.measure([batch], run)) for name, batch in corners.items()}


def misses(gate: Gate, scores: Sequence[Score], found: CornerScores) -> list[GateResult]:
    results = (r for name, own in found.items() for r in gate.for_corners(scores).judge(own, name))
    return [result for result in results if not result.passed]


def is_clear(miss: GateResult) -> bool:
    """A drift's limit follows the worst sample, so validation's may be higher than the search's."""
    is_drift = miss.check in ("drift", "median_drift")
    return not (is_drift and miss.value and miss.limit and miss.value <= _DOUBT * miss.limit)

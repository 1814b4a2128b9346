"""The search for one engine's best batch size and number of streams. It does no I/O."""

import math
from collections.abc import Callable, Iterable, Sequence

from planforge.runtime.manifest import ServingPoint

# More samples a second than this are worth a longer wait, and another stream's memory.
_LEAST_GAIN = 1.01
# In steps of batch size and of streams. The diagonal ones keep a call's time about the same.
_MOVES = ((0, 1), (-1, 1), (-2, 1), (-2, 2), (1, 0), (-1, 0), (1, -1), (0, -1))
_STRIDE = 4  # steps of batch size, on the first way up


def is_within(point: ServingPoint, limit_ms: float | None) -> bool:
    return limit_ms is None or point.p99_ms <= limit_ms


def best(points: Iterable[ServingPoint], limit_ms: float | None) -> ServingPoint:
    """The quickest of those with about the most samples a second. Failing the limit, of all."""
    points = list(points)
    within = [point for point in points if is_within(point, limit_ms)]
    most = max((point.samples_per_second for point in within), default=math.inf)
    level = [point for point in within if point.samples_per_second * _LEAST_GAIN >= most]
    return min(level or points, key=lambda point: point.p99_ms)


def explore(
    measure: Callable[[int, int], ServingPoint],
    sizes: Sequence[int],
    streams: Sequence[int],
    limit_ms: float | None,
) -> tuple[ServingPoint, ...]:
    """Up the batch sizes on one stream as far as the limit, then on to better neighbours."""
    found: dict[tuple[int, int], ServingPoint] = {}

    def visit(size: int, stream: int) -> None:
        if 0 <= size < len(sizes) and 0 <= stream < len(streams) and (size, stream) not in found:
            found[size, stream] = measure(sizes[size], streams[stream])

    last = len(sizes) - 1
    for size in sorted({0, *range(last, 0, -_STRIDE)}):
        visit(size, 0)
        if not is_within(found[size, 0], limit_ms):
            break
    left: set[tuple[int, int]] = set()
    while True:
        within = [point for point in found.values() if is_within(point, limit_ms)]
        highest = max(within or [found[0, 0]], key=lambda point: point.samples_per_second)
        size, stream = sizes.index(highest.batch), streams.index(highest.streams)
        if (size, stream) in left or not within:
            return tuple(found[place] for place in sorted(found))
        left.add((size, stream))
        for by_size, by_stream in _MOVES:
            visit(size + by_size, stream + by_stream)

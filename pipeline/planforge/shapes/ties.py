"""The rules that a model's sizes obey: one follows from others, or moves in steps.

The samples suggest the rules, and only those are kept that the model turns out to need.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from planforge.shapes.dimensions import Point

Accepts = Callable[[Point], bool]

_LARGEST_STEP = 1024
_MOST_TIES = 3
_MOST_ATTEMPTS = 200


@dataclass(frozen=True)
class Tie:
    """A size that is `(times * total + plus) // over`, of the sum or the product of others."""

    target: int
    sources: tuple[int, ...]
    total: Callable[[Sequence[int]], int]
    times: int
    plus: int
    over: int

    def size(self, point: Sequence[int]) -> int:
        return (self.times * self.total([point[s] for s in self.sources]) + self.plus) // self.over


@dataclass(frozen=True)
class Rules:
    base: Point  # a sample's sizes
    ties: tuple[Tie, ...]
    steps: dict[int, int]  # for each dimension that is neither tied nor stuck at the samples' sizes

    def moved(self, point: Point, sizes: dict[int, int]) -> Point:
        """`point` with these sizes, and with the tied ones following."""
        result = [sizes.get(dim, size) for dim, size in enumerate(point)]
        for tie in self.ties:
            result[tie.target] = tie.size(result)
        return tuple(result)

    def between(self, dim: int, low: int, high: int) -> range:
        """The sizes of a dimension that are a whole number of steps from the samples'."""
        step = self.steps.get(dim, 1)
        return range(low + (self.base[dim] - low) % step, high + 1, step)

    def nearest(self, wanted: Point, low: Point, high: Point) -> list[Point]:
        """Points from `low` to `high` that obey the rules, one for each size to be nearest in."""
        tied = {tie.target for tie in self.ties}
        allowed = {d: self.between(d, low[d], high[d]) for d in range(len(low)) if d not in tied}
        if not all(allowed.values()):
            return []
        start = {
            dim: sizes[min(bisect.bisect_left(sizes, wanted[dim]), len(sizes) - 1)]
            for dim, sizes in allowed.items()
        }
        found = []
        for favoured in allowed:
            point = self.moved(wanted, start)
            for tie in self.ties:
                for dim in sorted(tie.sources, key=favoured.__eq__):
                    point = self._within(point, tie, dim, allowed[dim], low, high)
            if all(a <= size <= b for a, size, b in zip(low, point, high, strict=True)):
                found.append(point)
        return list(dict.fromkeys(found))

    def _within(
        self, point: Point, tie: Tie, dim: int, sizes: range, low: Point, high: Point
    ) -> Point:
        """Moves `dim` no further than it takes to bring the tied size into its range."""

        def tied(size: int) -> int:
            return self.moved(point, {dim: size})[tie.target]

        first = bisect.bisect_left(sizes, low[tie.target], key=tied)
        last = bisect.bisect_right(sizes, high[tie.target], key=tied) - 1
        index = max(min(max(sizes.index(point[dim]), first), last), 0)
        return self.moved(point, {dim: sizes[index]})


def learn(seen: Sequence[Point], accepts: Accepts) -> Rules:
    """The fewest ties under which the sizes can move most freely. `accepts` should be cached."""
    seen = sorted(set(seen), key=lambda point: (0 in point, math.prod(point), point))

    def under(ties: tuple[Tie, ...], dims: Iterable[int]) -> dict[int, _Freedom]:
        return {dim: _freedom(Rules(seen[0], ties, {}), dim, seen, accepts) for dim in dims}

    def ways(found: dict[int, _Freedom]) -> int:
        return sum(freedom.ways for freedom in found.values())

    alone = under((), range(len(seen[0])))
    # One way is not enough: a model that slices its mask takes one that is too long.
    stuck = [dim for dim, freedom in alone.items() if freedom.ways < 2]
    best: tuple[Tie, ...] = ()
    freest = alone
    for ties in itertools.islice(_tie_sets(stuck, seen), _MOST_ATTEMPTS):
        found = alone | under(ties, {source for tie in ties for source in tie.sources})
        for tie in ties:
            found[tie.target] = _Freedom(0, min(found[source].ways for source in tie.sources))
        if ways(found) > ways(freest):
            best, freest = ties, found
        if ways(freest) == 2 * len(freest):
            break
    return Rules(seen[0], best, {dim: one.step for dim, one in freest.items() if one.step})


class _Freedom(NamedTuple):
    step: int  # 0 if it cannot move by itself
    ways: int  # of up and down, how many the model does not refuse


def _freedom(rules: Rules, dim: int, seen: Sequence[Point], accepts: Accepts) -> _Freedom:
    """The least step that the model accepts, several times over, as one could pass by rounding."""
    size = rules.base[dim]
    common = math.gcd(*(point[dim] - size for point in seen)) or abs(size) or 1
    for step in (n for n in range(1, min(common, _LARGEST_STEP) + 1) if common % n == 0):
        counts = (1, 5, 13, size // step // 2 | 1)
        moves = [count * step for count in counts if count * step <= max(size, step, 5)]
        ways = ([size + move for move in moves], [size - move for move in moves if move < size])
        free = [way for way in ways if all(accepts(rules.moved(rules.base, {dim: n})) for n in way)]
        if any(free):
            return _Freedom(step, len(free))
    return _Freedom(0, 0)


def _tie_sets(dims: Sequence[int], seen: Sequence[Point]) -> Iterator[tuple[Tie, ...]]:
    ties = [
        tie
        for count, total in ((1, sum), (2, sum), (3, sum), (2, math.prod))
        for sources in itertools.combinations(dims, count)
        for target in dims
        if target not in sources
        for tie in _fitting(target, sources, total, seen)
    ]
    ties.sort(key=lambda tie: (tie.over > 1, abs(tie.plus)))
    for count in range(1, _MOST_TIES + 1):
        for chosen in itertools.combinations(ties[:_MOST_ATTEMPTS], count):
            targets = {tie.target for tie in chosen}
            if len(targets) == count and not any(targets & set(t.sources) for t in chosen):
                yield chosen


def _fitting(
    target: int,
    sources: tuple[int, ...],
    total: Callable[[Sequence[int]], int],
    seen: Sequence[Point],
) -> Iterator[Tie]:
    """The ties of this form that hold in every sample."""
    pairs = sorted((total([point[s] for s in sources]), point[target]) for point in seen)
    (x0, y0), (x1, y1) = pairs[0], pairs[-1]
    run, rise = (x1 - x0, y1 - y0) if x1 > x0 else (x1, y1)
    if run <= 0 or rise <= 0:
        return
    # Rounding down leaves the rise uncertain by one.
    divisors = range(max(run // (rise + 1), 2), run // max(rise - 1, 1) + 2) if run > rise else ()
    likeliest = sorted(divisors, key=lambda over: (-(over & -over), abs(over - run / rise)))
    slopes = [(times, 1) for times in sorted({1, max(rise // run, 1)})]

    def fit(times: int, over: int) -> Tie | None:
        gaps = [y * over - times * x for x, y in pairs]
        possible = range(max(gaps), min(gaps) + over)
        usual = [plus for plus in (0, over - 1, over, -over) if plus in possible]
        plus = [*usual, *possible[len(possible) // 2 :][:1]]
        return Tie(target, sources, total, times, plus[0], over) if plus else None

    yield from filter(None, itertools.starmap(fit, slopes))
    yield from itertools.islice(filter(None, (fit(1, over) for over in likeliest)), 2)

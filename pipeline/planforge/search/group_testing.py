"""Group testing: many knobs in one build, halving each group in which something happens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from planforge.routes.route import Route
from planforge.search.evidence import Evidence, Move, Step

# In standard deviations of one trial. A missed gain costs more than a wasted build, and a missed
# loss costs nothing, since its group is left out anyway.
_HELPS = 1.8
_HURTS = 3.0
_CERTAIN = 4.5  # an effect this large is trusted even when it was found by subtraction


@dataclass(frozen=True)
class Group:
    moves: tuple[Move, ...]
    effect: float  # on the time; not finite when unknown
    fails: bool = False


def deal(moves: Sequence[Move], count: int) -> list[tuple[Move, ...]]:
    """About `count` even groups. Two values of one knob never share a group."""
    groups: list[dict[str, str]] = [{} for _ in range(count)]
    for name, value in moves:
        if all(name in group for group in groups):
            groups.append({})
        min((group for group in groups if name not in group), key=len)[name] = value
    return [tuple(group.items()) for group in groups if group]


@dataclass
class Screen:
    """One pass over some moves, all of them tried on the same base route."""

    evidence: Evidence
    base: Route
    harmful: set[Move] = field(default_factory=set)  # alone, these fail or slow the engine
    inert: set[Move] = field(default_factory=set)  # these left the engine as it was
    _helpful: list[Group] = field(default_factory=list)
    _level: float = 0.0

    def run(self, groups: Sequence[tuple[Move, ...]]) -> Step[Route]:
        """Returns the base with every move that helped, measured."""
        evidence, size = self.evidence, max(map(len, groups))
        routes = [self._route(moves) for moves in groups]
        yield from evidence.measure(routes)
        self._level = evidence.level(self.base, routes)
        suspects = self._triage([self._read(moves) for moves in groups])
        unsure: list[tuple[Move, ...]] = []
        hidden: list[Move] = []
        combined: set[Move] = set()
        while suspects or unsure or hidden:
            # Each new find is combined at once, because the search may be stopped at any trial.
            gains = self._gains(suspects)
            batch = [] if combined.issuperset(gains) else [self._route(gains)]
            combined.update(gains)
            if len(hidden) >= size or not suspects:
                unsure, hidden = unsure + deal(hidden, max(1, len(hidden) // size)), []
            halves = [group.moves[: len(group.moves) // 2] for group in suspects]
            yield from evidence.measure([*batch, *map(self._route, [*halves, *unsure])])
            found, unsure = [self._read(moves) for moves in unsure], []
            for whole, half in zip(suspects, map(self._read, halves), strict=True):
                found += self._split(whole, half, unsure, hidden)
            suspects = self._triage(found)
        result = self._route(self._gains([]))
        yield from evidence.measure([result])
        return result

    def _split(
        self, whole: Group, half: Group, unsure: list[tuple[Move, ...]], hidden: list[Move]
    ) -> list[Group]:
        """Infers the other half. If that cannot be done, queues it for a build of its own."""
        noise = self.evidence.noise
        rest = Group(whole.moves[len(half.moves) :], whole.effect - half.effect)
        if half.fails:
            if not abs(rest.effect) < _HELPS * noise:
                hidden += rest.moves
            return [half]
        if whole.fails:
            return [half, Group(rest.moves, rest.effect, fails=True)]
        if abs(half.effect) < min(_HELPS * noise, abs(whole.effect) / 2):
            rest = Group(rest.moves, whole.effect)  # subtracting noise would only add to it
        if abs(rest.effect) > _CERTAIN * noise or (
            rest.effect > _HURTS * noise and whole.effect > 0
        ):
            return [half, rest]
        if rest.effect < -_HELPS * noise or rest.effect > _HURTS * noise:
            unsure.append(rest.moves)
        return [half]

    def _triage(self, groups: Sequence[Group]) -> list[Group]:
        """Files the single moves, and returns the groups to split, the most helpful first."""
        noise, suspects = self.evidence.noise, []
        for group in groups:
            if not group.fails and -_HELPS * noise <= group.effect <= _HURTS * noise:
                continue
            if len(group.moves) > 1:
                suspects.append(group)
            elif group.fails or group.effect > 0:
                self.harmful.update(group.moves)
            else:
                self._helpful.append(group)
        return sorted(suspects, key=lambda group: 0 if group.fails else group.effect)

    def _gains(self, suspects: Sequence[Group]) -> list[Move]:
        """The best come last, so they win where a knob has several helpful values."""
        groups = [g for g in (*self._helpful, *suspects) if not g.fails and g.effect < 0]
        return [move for g in sorted(groups, key=lambda g: -g.effect) for move in g.moves]

    def _read(self, moves: tuple[Move, ...]) -> Group:
        route, evidence = self._route(moves), self.evidence
        if evidence.passed(route) and evidence.same_engine(route, self.base):
            self.inert.update(moves)
            return Group(moves, 0.0)
        effect = evidence.time(route) - self._level
        return Group(
            moves, effect if math.isfinite(effect) else math.nan, not evidence.passed(route)
        )

    def _route(self, moves: Sequence[Move]) -> Route:
        return self.evidence.space.step(self.base, dict(moves))

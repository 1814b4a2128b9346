"""A short series of graphs for one precision, from everything low to nearly everything safe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from planforge.io import records

# The share of the error, squared, that each further rung may leave.
_ERROR_LEFT = (0.6, 0.35, 0.15, 0.05, 0.01)
RUNGS = len(_ERROR_LEFT) + 1
_LEAST_WORK_LEFT = 0.1
_SPOILS_A_CORNER = 2  # times the error that all groups together put on the samples


@dataclass(frozen=True)
class Group:
    nodes: tuple[str, ...]
    error: float  # the outputs' relative error when these nodes alone are low
    work: float  # their share of the compute
    corner_error: float = 0.0  # like `error`, on the smallest input that a profile allows

    @property
    def harm(self) -> str:
        harm = f"its group alone puts a {self.error:.2%} error on the outputs"
        is_worse = self.corner_error > _SPOILS_A_CORNER * self.error
        return harm + f", and {self.corner_error:.2%} at the smallest corner" * is_worse


@dataclass(frozen=True)
class Ladder:
    knobs: dict[str, str] = field(default_factory=dict)  # the values that simulated best
    groups: tuple[Group, ...] = ()  # the most harm for the least compute first
    rungs: tuple[int, ...] = (0,)  # how many of the groups each keeps high
    # What has not been simulated yet, since a search seldom needs it.
    knobs_guessed: bool = False
    groups_unknown: bool = False

    @property
    def height(self) -> int:
        """Until the groups are known, a second rung stands for all that may lie above the first."""
        return 2 if self.groups_unknown else len(self.rungs)

    def high(self, rung: int, precision: str) -> dict[str, str]:
        return {
            node: f"in {precision}, {group.harm}"
            for group in self.groups[: self.rungs[rung]]
            for node in group.nodes
        }

    def culprits(self, rung: int) -> list[Group]:
        """The groups that are still low on `rung` and cause most of its error, the worst first."""
        low = sorted(self.groups[self.rungs[rung] :], key=lambda group: -group.error)
        return [group for group in low[:8] if group.error >= low[0].error / 3]


def spoils_a_corner(error: float, groups: Sequence[Group]) -> bool:
    return error > _SPOILS_A_CORNER * math.hypot(*(group.error for group in groups))


def build(knobs: dict[str, str], groups: Sequence[Group]) -> Ladder:
    """Errors of separate groups are taken to add up in their squares.

    A group that is harmless on the samples may clip an unusual input. Such groups go first.
    """
    work = sum(group.work for group in groups)
    spoilers = [group for group in groups if spoils_a_corner(group.corner_error, groups)]
    if sum(group.work for group in spoilers) > work / 2:  # then no few groups are to blame
        spoilers = []
    order = sorted(groups, key=lambda g: (g not in spoilers, -(g.error**2) / (g.work + 1e-3)))
    squares, rungs = [group.error**2 for group in order], [0]
    for allowed in (1.0, *_ERROR_LEFT[1:]) if spoilers else _ERROR_LEFT:
        count = next(n for n in range(len(order) + 1) if sum(squares[n:]) <= allowed * sum(squares))
        # One overwhelming group must not use up every rung.
        count = max(count, rungs[-1] + 1, len(spoilers))
        if count < len(order) and sum(g.work for g in order[count:]) >= _LEAST_WORK_LEFT * work:
            rungs.append(count)
    return Ladder(knobs, tuple(order), tuple(rungs))


def read_ladders(folder: Path) -> dict[str, Ladder]:
    return records.read(dict[str, Ladder], folder / "ladders.json")


def write_ladders(folder: Path, ladders: dict[str, Ladder]) -> None:
    records.write(folder / "ladders.json", ladders)

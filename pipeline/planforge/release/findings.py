"""What a trial log says, for the report and for DVC's plots."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from planforge.accuracy.settings import LOSSES
from planforge.runtime.manifest import GateResult
from planforge.tuning.trials.results import Trial

Change = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Measure:
    """The one gate result by which trials are compared."""

    title: str
    is_loss: bool
    values: dict[int, float]  # by trial index
    limit: float | None  # None if it is not the same for all


@dataclass(frozen=True)
class Worth:
    change: Change  # several knobs, if no two trials differ in one of them alone
    speedup: float
    pairs: int
    spoils: bool  # it made an accurate route inaccurate


def telling_measure(trials: Sequence[Trial]) -> Measure | None:
    """A loss if there is one: the one that failed most trials, or came closest to its limit."""
    found: dict[tuple[str, str], dict[int, GateResult]] = {}
    for trial in trials:
        for gate in trial.gates:
            if gate.value is not None and gate.on == "selection":
                found.setdefault((gate.title, gate.output), {})[trial.index] = gate

    def weight(key: tuple[str, str]) -> tuple[bool, int, int, float]:
        gates = list(found[key].values())
        closeness = max((g.value or 0) / g.limit if g.limit else 0 for g in gates)
        return gates[0].metric in LOSSES, len(gates), sum(not g.passed for g in gates), closeness

    if not found:
        return None
    key = max(found, key=weight)
    limits = {gate.limit for gate in found[key].values()}
    values = {index: gate.value or 0.0 for index, gate in found[key].items()}
    limit = limits.pop() if len(limits) == 1 else None
    return Measure(f"{key[0]} of {key[1]}", weight(key)[0], values, limit)


def best_so_far(trials: Sequence[Trial]) -> list[float | None]:
    """After each trial, the least latency of those that passed."""
    best: list[float | None] = [None]
    for trial in trials:
        own = trial.latency_ms if trial.status == "passed" and not trial.draft else None
        best.append(min(filter(None, (best[-1], own)), default=None))
    return best[1:]


def default_route(trials: Sequence[Trial]) -> dict[str, str]:
    """Every knob that some trial left alone. A log that marks no changes begins with it."""
    if trials[0].changes is None:
        return trials[0].route
    return {n: v for t in trials for n, v in t.route.items() if n not in (t.changes or {})}


def knob_worth(trials: Sequence[Trial]) -> list[Worth]:
    """Each value against the default, from the pairs of trials that differ in least else."""
    timed, first = [t for t in trials if t.latency_ms and not t.draft], default_route(trials)
    pairs: dict[Change, list[tuple[Trial, Trial]]] = {}
    for before, after in itertools.permutations(timed, 2):
        change = tuple(difference(before.route, after.route).items())
        if change and all(before.route.get(name) == first.get(name) for name, _ in change):
            pairs.setdefault(change, []).append((before, after))
    smallest: dict[tuple[str, str], Change] = {}
    for change in sorted(pairs, key=len):
        for setting in change:
            smallest.setdefault(setting, change)
    found = [
        Worth(
            change,
            statistics.geometric_mean(
                (a.latency_ms or 1) / (b.latency_ms or 1) for a, b in pairs[change]
            ),
            len(pairs[change]),
            any((a.status, b.status) == ("passed", "inaccurate") for a, b in pairs[change]),
        )
        for change in dict.fromkeys(smallest.values())
    ]
    return sorted(found, key=lambda worth: -worth.speedup)


def difference(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in after.items() if before.get(name) != value}

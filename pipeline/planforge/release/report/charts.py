"""Where the report's charts put their marks. The template draws them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from planforge.release import findings
from planforge.tuning.trials.results import Trial

# The plot area, within a 480 by 290 picture.
LEFT, RIGHT, TOP, BOTTOM = 56, 466, 14, 244
_LANE = 44  # for values that an axis cannot hold
_NEGLIGIBLE = 1e-4  # of the largest error or its limit
_LOG_FROM = 8  # the ratio of the largest value to the smallest


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float
    log: bool

    @staticmethod
    def around(values: Sequence[float], start: float, end: float) -> "Axis":
        low, high = min(values), max(values)
        if low > 0 and high / low >= _LOG_FROM:
            margin = (high / low) ** 0.07
            return Axis(low / margin, high * margin, start, end, True)
        margin = (high - low) * 0.1 or abs(high) * 0.1 or 1
        return Axis(max(low - margin, min(low, 0)), high + margin, start, end, False)

    def __call__(self, value: float) -> float:
        low, high, at = (math.log(v) if self.log else v for v in (self.low, self.high, value))
        return round(self.start + (at - low) / (high - low) * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            factors = (1, 2, 5) if self.high / self.low < 150 else (1,)
            values = [f * 10.0**p for p in powers[:: 1 + len(powers) // 8] for f in factors]
        else:
            rough = (self.high - self.low) / 6
            unit = 10.0 ** math.floor(math.log10(rough))
            step = next(f * unit for f in (1, 2, 5, 10) if f * unit >= rough)
            values = [(math.ceil(self.low / step) + n) * step for n in range(7)]
        return [(self(v), f"{v:.6g}") for v in values if self.low <= v <= self.high]


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    trial: Trial


@dataclass(frozen=True)
class Chart:
    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[Mark]
    limit: float | None = None  # the x of a gate's limit
    line: str = ""  # an SVG path


def latency_against_error(trials: Sequence[Trial]) -> Chart | None:
    measure, timed = findings.telling_measure(trials), [t for t in trials if t.latency_ms]
    if measure is None or not timed:
        return None
    values = [*measure.values.values(), *([] if measure.limit is None else [measure.limit])]
    # Mere rounding would stretch a logarithmic axis without end, so it gets a lane of its own.
    least = max(values) * _NEGLIGIBLE if measure.is_loss else -math.inf
    exact = min(values) < least
    unmeasured = any(trial.index not in measure.values for trial in timed)
    on_axis = [value for value in values if value >= least]
    x = Axis.around(on_axis, LEFT + _LANE * exact, RIGHT - 1.6 * _LANE * unmeasured)
    y = Axis.around([trial.latency_ms or 0 for trial in timed], BOTTOM, TOP)
    zero, unknown = LEFT + _LANE / 3, RIGHT - _LANE / 2

    def place(value: float | None) -> float:
        return unknown if value is None else zero if value < least else x(value)

    ticks = [tick for tick in x.ticks() if not (exact and tick[1] == "0")]
    return Chart(
        f"{measure.title} ({'lower' if measure.is_loss else 'higher'} is better)",
        "latency, ms",
        [*[(zero, "~0")] * exact, *ticks, *[(unknown, "no value")] * unmeasured],
        y.ticks(),
        [Mark(place(measure.values.get(t.index)), y(t.latency_ms or 0), t) for t in timed],
        None if measure.limit is None else place(measure.limit),
    )


def progress(trials: Sequence[Trial]) -> Chart | None:
    latencies = [trial.latency_ms for trial in trials if trial.latency_ms]
    if not latencies:
        return None
    ends = list(itertools.accumulate(trial.seconds for trial in trials))
    x = Axis(0, ends[-1] * 1.04 or 1, LEFT, RIGHT, log=False)
    y = Axis.around(latencies, BOTTOM, TOP)
    steps = [(x(t), y(ms)) for t, ms in zip(ends, findings.best_so_far(trials), strict=True) if ms]
    line = "".join(f"H{a}V{b}" if i else f"M{a} {b}" for i, (a, b) in enumerate(steps))
    marks = [
        Mark(x(end), y(trial.latency_ms), trial)
        for end, trial in zip(ends, trials, strict=True)
        if trial.latency_ms
    ]
    return Chart("seconds of search", "latency, ms", x.ticks(), y.ticks(), marks, line=line)

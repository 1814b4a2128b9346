"""Samples a second against p99, for each batch size and number of streams that was tried."""

from dataclasses import dataclass

from planforge.release.report.charts import BOTTOM, LEFT, RIGHT, TOP, Axis, Chart
from planforge.runtime.manifest import Serving, ServingPoint


@dataclass(frozen=True)
class PointMark:
    x: float
    y: float
    point: ServingPoint
    is_plain: bool
    is_best: bool


def throughput_against_p99(serving: Serving, with_plain: bool) -> tuple[Chart, list[PointMark]]:
    """The chart's frame, and its marks with the best last."""
    sides = [(serving.plain_points, serving.plain, True)] * with_plain
    sides.append((serving.points, serving, False))
    points, limit = [point for own, _, _ in sides for point in own], serving.p99_limit_ms
    x = Axis.around([*(point.p99_ms for point in points), *filter(None, [limit])], LEFT, RIGHT)
    y = Axis(0, 1.08 * max(point.samples_per_second for point in points), BOTTOM, TOP, log=False)
    marks = [
        PointMark(x(p.p99_ms), y(p.samples_per_second), p, is_plain, p.where == best.where)
        for own, best, is_plain in sides
        for p in own
        if best
    ]
    y_ticks = [(at, _short(float(text))) for at, text in y.ticks()]
    frame = Chart("p99, ms", "samples a second", x.ticks(), y_ticks, [], limit and x(limit))
    return frame, sorted(marks, key=lambda mark: mark.is_best)


def _short(rate: float) -> str:
    return f"{rate / 1e6:g}M" if rate >= 1e6 else f"{rate / 1e3:g}k" if rate >= 1e3 else f"{rate:g}"

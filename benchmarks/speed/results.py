"""The measurements as JSON, and as the tables of the docs."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from planforge.io import records
from planforge.runtime.manifest import Estimate

BEST_RECIPE = "The quantizer's best recipe"
_MARK = "<!-- written by benchmarks.speed -->\n"
_KEPT = 0.99


@dataclass(frozen=True)
class Rival:
    name: str
    latency_ms: float
    ratio: Estimate  # its time over the release's
    accuracy: float | None


@dataclass(frozen=True)
class Result:
    backend: str
    workload: str
    in_means: bool
    device: str
    versions: dict[str, str]
    route: dict[str, str]
    trials: int
    tuning_seconds: float
    latency_ms: float
    accuracy: float | None
    fp32_accuracy: float | None
    matrix_share: float | None
    rivals: tuple[Rival, ...]

    def best_recipe(self) -> Rival | None:
        """The fastest that keeps 99% of the accuracy or, if none does, the most accurate."""
        recipes = [rival for rival in self.rivals if "quantize_" in rival.name]
        enough = [r for r in recipes if (r.accuracy or 0) >= _KEPT * (self.fp32_accuracy or 0)]
        if enough:
            return min(enough, key=lambda recipe: recipe.latency_ms)
        return max(recipes, key=lambda recipe: recipe.accuracy or 0, default=None)


def read(file: Path) -> list[Result]:
    return [records.parse(Result, entry) for entry in json.loads(file.read_text())]


def merge(file: Path, new: Iterable[Result]) -> list[Result]:
    """A workload's new result replaces its old one."""
    old = read(file) if file.exists() else []
    latest = {(result.backend, result.workload): result for result in (*old, *new)}
    merged = [latest[key] for key in sorted(latest)]
    records.write(file, merged)
    return merged


def write_tables(page: Path, results: Sequence[Result]) -> None:
    before, _, after = page.read_text().split(_MARK)
    tables = "\n".join(_table(rows(results)) for rows in (_means, _releases, _rivals))
    page.write_text(f"{before}{_MARK}\n{tables}\n{_hardware(results)}\n{_MARK}{after}")


def _table(rows: Iterator[Sequence[str]]) -> str:
    header = next(rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _percent(share: float | None, digits: int = 2) -> str:
    return "" if share is None else f"{share:.{digits}%}"


def _means(results: Sequence[Result]) -> Iterator[Sequence[str]]:
    ratios = defaultdict(list)
    for result in (result for result in results if result.in_means):
        if best := result.best_recipe():
            ratios[result.backend, BEST_RECIPE].append(best.ratio.value)
        for rival in (rival for rival in result.rivals if "quantize_" not in rival.name):
            ratios[result.backend, rival.name].append(rival.ratio.value)
    yield "Backend", "Baseline", "Workloads", "Speed-up, geometric mean", "Least"
    for (backend, name), values in ratios.items():
        mean = statistics.geometric_mean(values)
        yield f"`{backend}`", name, str(len(values)), f"{mean:.2f}x", f"{min(values):.2f}x"


def _releases(results: Sequence[Result]) -> Iterator[Sequence[str]]:
    yield "Backend", "Workload", "Route", "ms", "Accuracy", "FP32's", "Tuning", "Matrix rate"
    for result in results:
        yield (
            f"`{result.backend}`",
            result.workload + ", not in the means" * (not result.in_means),
            "`" + " ".join(f"{knob}={value}" for knob, value in result.route.items()) + "`",
            f"{result.latency_ms:.4g}",
            _percent(result.accuracy),
            _percent(result.fp32_accuracy),
            f"{result.tuning_seconds:.0f} s, {result.trials} trial{'s' * (result.trials > 1)}",
            _percent(result.matrix_share, 0),
        )


def _rivals(results: Sequence[Result]) -> Iterator[Sequence[str]]:
    yield "Backend", "Workload", "Baseline", "ms", "Accuracy", "The release's speed-up"
    for result in results:
        for rival in result.rivals:
            yield (
                f"`{result.backend}`",
                result.workload,
                rival.name + " (the best)" * (rival == result.best_recipe()),
                f"{rival.latency_ms:.4g}",
                _percent(rival.accuracy),
                f"{rival.ratio.value:.2f}x ({rival.ratio.low:.2f} to {rival.ratio.high:.2f})",
            )


def _hardware(results: Sequence[Result]) -> str:
    lines = (
        f"- `{r.backend}`: {r.device}, {', '.join(f'{k} {v}' for k, v in r.versions.items())}\n"
        for r in results
    )
    return "".join(dict.fromkeys(lines))

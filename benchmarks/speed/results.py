"""The measurements as JSON, and as the tables of the docs."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.waiting import manual
from benchmarks.waiting.building import Wait
from benchmarks.waiting.workloads import WORKLOADS

from planforge.io import records
from planforge.runtime.manifest import Estimate

FILE = Path(__file__).with_name("results.json")
_KEPT = 0.99


@dataclass(frozen=True)
class Entry:
    name: str
    builds_ms: tuple[float, ...]
    ratio: Estimate  # its fastest build's time over the release's
    score: float | None
    metric: str | None = None  # the gate's, if there are no labels to give top-1
    passed: bool = True  # that check
    search: str | None = None  # what planforge did, where it is its own rival

    @property
    def is_recipe(self) -> bool:
        return "quantize_" in self.name


@dataclass(frozen=True)
class Result:
    backend: str
    workload: str
    device: str
    versions: dict[str, str]
    route: dict[str, str]
    release: Entry
    fp32_accuracy: float | None
    rivals: tuple[Entry, ...]
    wait: Wait | None = None
    built_before: bool = False  # by another command than the one that timed it

    def is_accurate(self, entry: Entry) -> bool:
        return entry.passed and (entry.score or 0) >= _KEPT * (self.fp32_accuracy or 0)

    def best_recipe(self) -> Entry | None:
        """The fastest that is accurate or, if none is, the most accurate."""
        recipes = [rival for rival in self.rivals if rival.is_recipe]
        if accurate := list(filter(self.is_accurate, recipes)):
            return min(accurate, key=lambda recipe: min(recipe.builds_ms))
        return max(recipes, key=lambda recipe: recipe.score or 0, default=None)


def read(file: Path) -> list[Result]:
    return [records.parse(Result, entry) for entry in json.loads(file.read_text())]


def keep(new: Iterable[Result], file: Path = FILE) -> None:
    """A workload's new result replaces its old one. The manual follows the repository's file."""
    every = [*(read(file) if file.exists() else []), *new]
    latest = {(result.backend, result.workload): result for result in every}
    records.write(file, [latest[key] for key in sorted(latest)])
    if file.resolve() == FILE.resolve():
        manual.PAGE.write_text(page_with(manual.PAGE.read_text(), read(file)))


def page_with(page: str, results: Sequence[Result]) -> str:
    return manual.with_part(page, "benchmarks.speed", tables(results))


def tables(results: Sequence[Result]) -> str:
    made = [manual.table(rows(results)) for rows in (_means, _releases, _rivals)]
    return "\n".join((*made, _hardware(results)))


def _mean(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}x of {len(ratios)}" if ratios else ""


def _means(results: Sequence[Result]) -> Iterator[Sequence[str]]:
    ratios = defaultdict(dict)
    for result in results:
        named = {rival.name: rival for rival in result.rivals if not rival.is_recipe}
        if best := result.best_recipe():
            named["The quantizer's best recipe"] = best
        for name, rival in named.items():
            ratios[result.backend, name][result.workload] = rival.ratio.value
    yield "Backend", "Baseline", "Mean", "Without padded text", "Text of mixed lengths", "Least"
    for (backend, name), found in sorted(ratios.items()):
        yield (
            f"`{backend}`",
            name,
            _mean(list(found.values())),
            _mean([ratio for n, ratio in found.items() if not WORKLOADS[n].is_padded]),
            _mean([ratio for n, ratio in found.items() if WORKLOADS[n].has_mixed_lengths]),
            f"{min(found.values()):.2f}x",
        )


def _times(entry: Entry) -> str:
    fastest, *others = (f"{ms:.4g}" for ms in sorted(entry.builds_ms))
    return fastest + f" (other builds: {', '.join(others)})" * bool(others)


def _score(result: Result, entry: Entry) -> str:
    if entry.score is None:
        return "" if entry.passed else "no score"
    text = f"`{entry.metric}` {entry.score:.4f}" if entry.metric else f"{entry.score:.2%}"
    return text + ", too low" * (not result.is_accurate(entry))


def _releases(results: Sequence[Result]) -> Iterator[Sequence[str]]:
    yield "Backend", "Workload", "Route", "ms", "Accuracy", "FP32's", "Wait"
    for result in results:
        wait = result.wait
        yield (
            f"`{result.backend}`",
            result.workload + ", built by an earlier command" * result.built_before,
            "`" + " ".join(f"{knob}={value}" for knob, value in result.route.items()) + "`",
            _times(result.release),
            _score(result, result.release),
            f"{result.fp32_accuracy:.2%}" if result.fp32_accuracy else "",
            f"{sum(wait['seconds'].values()):.0f} s" if wait else "",
        )


def _rivals(results: Sequence[Result]) -> Iterator[Sequence[str]]:
    yield "Backend", "Workload", "Baseline", "ms", "Accuracy", "The release's speed-up"
    for result in results:
        for rival in result.rivals:
            remark = "the best" if rival == result.best_recipe() else rival.search
            yield (
                f"`{result.backend}`",
                result.workload,
                rival.name + f" ({remark})" * bool(remark),
                _times(rival),
                _score(result, rival),
                f"{rival.ratio.value:.2f}x ({rival.ratio.low:.2f} to {rival.ratio.high:.2f})",
            )


def _hardware(results: Sequence[Result]) -> str:
    lines = (
        f"- `{r.backend}`: {r.device}, {', '.join(f'{k} {v}' for k, v in r.versions.items())}\n"
        for r in results
    )
    return "".join(dict.fromkeys(lines))

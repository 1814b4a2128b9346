"""The long searches as JSON, and as the manual's table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.waiting import manual, waits
from benchmarks.waiting.building import Wait

from planforge.io import records
from planforge.runtime.manifest import Estimate

FILE = Path(__file__).with_name("results.json")


@dataclass(frozen=True)
class Result:
    wait: Wait  # of the default search
    seconds: float
    trials: int
    drafts: int  # among those
    differences: str
    default_ms: float
    long_ms: float
    gain: Estimate

    @property
    def key(self) -> tuple[str, str]:
        return self.wait["backend"]["name"], self.wait["workload"]


def read(file: Path) -> list[Result]:
    return records.read(list[Result], file)


def keep(new: Sequence[Result], file: Path = FILE) -> None:
    """A workload's new result replaces its old one. The manual follows the repository's file."""
    latest = {result.key: result for result in (*(read(file) if file.exists() else ()), *new)}
    records.write(file, [latest[key] for key in sorted(latest)])
    if file.resolve() == FILE.resolve():
        waits.keep(result.wait for result in new)
        manual.PAGE.write_text(page_with(manual.PAGE.read_text(), read(file)))


def page_with(page: str, results: Sequence[Result]) -> str:
    return manual.with_part(page, "benchmarks.long_search", table(results))


def table(results: Sequence[Result]) -> str:
    return manual.table(_rows(results))


def _rows(results: Sequence[Result]) -> Iterator[Sequence[str]]:
    search = "Budget", "Trials", "It ships"
    yield "Backend", "Workload", "Device", *search, "Default, ms", "Long, ms", "Gain"
    for result in results:
        (backend, workload), gain = result.key, result.gain
        yield (
            f"`{backend}`",
            workload,
            result.wait["backend"]["device"],
            f"{result.seconds:.0f} s",
            str(result.trials) + f", {result.drafts} only as drafts" * bool(result.drafts),
            result.differences,
            f"{result.default_ms:.4g}",
            f"{result.long_ms:.4g}",
            f"{gain.value:.3f}x ({gain.low:.3f} to {gain.high:.3f})",
        )

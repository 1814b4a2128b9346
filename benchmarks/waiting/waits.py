"""The waits as JSON, and as the manual's table."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from . import manual
from .building import Wait

FILE = Path(__file__).with_name("results.json")
# The short name of each workload whose wait is listed.
LISTED = {
    "dinov2": "dinov2-b8",
    "distilbert": "distilbert-b32",
    "resnet50": "resnet50-b32",
    "vit": "vit-b32",
}
_STAGES = ("init", "compose", "export", "prepare", "calibrate", "tune", "validate", "serialize")


def read(file: Path) -> list[Wait]:
    """Under their full names."""
    stored = json.loads(file.read_bytes()).values()
    return [w | {"workload": LISTED.get(w["workload"], w["workload"])} for w in stored]


def keep(new: Iterable[Wait], file: Path = FILE) -> None:
    """A new wait replaces the old one on its device. The manual follows the repository's file."""
    old = read(file) if file.exists() else []
    listed = (wait for wait in (*old, *new) if wait["workload"] in LISTED.values())
    latest = {"{backend[name]} {workload} {backend[device]}".format(**w): w for w in listed}
    file.write_text(json.dumps(latest, indent=1, sort_keys=True) + "\n")
    if file.resolve() == FILE.resolve():
        manual.PAGE.write_text(page_with(manual.PAGE.read_text(), read(file)))


def page_with(page: str, waits: Sequence[Wait]) -> str:
    return manual.with_part(page, "benchmarks.waiting", manual.table(_rows(waits)))


def _rows(waits: Sequence[Wait]) -> Iterator[Sequence[str]]:
    yield "Backend", "Workload", "Device", *(f"`{stage}`" for stage in _STAGES), "All", "Trials"
    for wait in waits:
        seconds = wait["seconds"]
        yield (
            f"`{wait['backend']['name']}`",
            wait["workload"],
            wait["backend"]["device"],
            *(f"{seconds[stage]:.1f}" for stage in _STAGES),
            f"{sum(seconds.values()):.0f}",
            str(wait["trials"]),
        )

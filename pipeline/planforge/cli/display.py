"""What the terminal shows. Markup is off, so that users' names stay text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from planforge.release.rebuilds import rebuild_account, why_no_default
from planforge.routes.route import Route
from planforge.runtime.manifest import GateResult, Manifest
from planforge.tuning.trials.results import Trial


def console() -> Console:
    plain = Console(markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = 160  # a log has no edge to wrap at
    return plain


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(
        box=box.SIMPLE_HEAD if any(header) else None,
        show_header=any(header),
        show_edge=False,
        pad_edge=False,
    )
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*row)
    screen = console()
    with screen.capture() as captured:
        screen.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


class TuningDisplay:
    """A line for each finished trial, and on a terminal a bar for the one that is running."""

    def __init__(self, bar: Progress, budget: int | None) -> None:
        self._bar = bar
        self._task = bar.add_task("checking the profiles", total=budget)

    def note(self, text: str) -> None:
        self._bar.console.print(text)
        self._bar.update(self._task, description="")

    def started(self, index: int, route: Route) -> None:
        self._bar.update(self._task, completed=index, description=f"trial {index + 1}: {route!r}")

    def finished(self, trial: Trial, route: Route, reused: bool) -> None:
        latency = f"{trial.latency_ms:9.3f} ms" if trial.latency_ms else " " * 12
        took = "reused" if reused else f"{trial.seconds:4.0f} s"
        self._bar.console.print(
            f"{trial.index + 1:3} {trial.status:10} {latency} {took}  {route!r}"
        )
        if trial.message:
            self._bar.console.print(f"    {' '.join(trial.message.split())[:400]}", style="dim")


@contextmanager
def tuning_display(budget: int | None) -> Iterator[TuningDisplay]:
    screen = console()
    text = TextColumn("{task.description}", markup=False)
    columns = (SpinnerColumn(), BarColumn(20), TimeElapsedColumn(), text)
    # Redrawing often would take CPU time from the engine that is being timed.
    bar = Progress(
        *columns,
        console=screen,
        transient=True,
        refresh_per_second=1,
        disable=not screen.is_terminal,
    )
    with bar:
        yield TuningDisplay(bar, budget)


def print_summary(manifest: Manifest, folder: Path) -> None:
    changes, rebuilt = Route(manifest.changes), rebuild_account(manifest)
    backend, latency, gain = manifest.backend, manifest.latency_ms, manifest.speedup
    tuned = f"{latency.tuned:.3f} ms"
    if manifest.objective == "throughput":
        tuned += f", {manifest.samples_per_second:,.0f} samples/s"
    elif manifest.objective != "median":
        tuned += f" at {manifest.objective}"
    if gain and changes:
        tuned += f", {gain.value:.2f}x (95% interval {gain.low:.2f} to {gain.high:.2f})"
    rows = [
        ("release", str(folder)),
        ("backend", f"{backend.name} {backend.versions['runtime']} on {backend.device}"),
        *(("rebuild", line) for line in rebuilt),
        ("default", f"{latency.default:.3f} ms" if latency.default else why_no_default(manifest)),
        ("tuned", tuned),
        ("route", repr(changes)),
        ("precision", ", ".join(f"{s:.1%} {name}" for name, s in manifest.precision_share.items())),
    ]
    rows += [("rejected", rejection.reason) for rejection in manifest.rejected_finalists]
    if manifest.random_data:
        rows.append(
            ("WARNING", "validated on random data only. Give real samples before you ship it.")
        )
    print()
    print_table(("", ""), rows)
    print()
    if command := manifest.provenance.get("command"):
        print(f"To build this route by hand:\n{command}\n")
    header = ("gate", "output", "on", "samples", "value", "limit", "")
    print_table(header, list(map(_gate_row, _one_line_for_corners(manifest.gates))))


def _one_line_for_corners(results: Sequence[GateResult]) -> list[GateResult]:
    """The manifest has every corner. The table has the one that came closest to its limit."""
    corners: dict[tuple[str, str], list[GateResult]] = {}
    for result in results:
        if result.on != "acceptance":
            corners.setdefault((result.title, result.output), []).append(result)
    closest = (min(c, key=lambda r: abs((r.value or 0) - (r.limit or 0))) for c in corners.values())
    return [*(result for result in results if result.on == "acceptance"), *closest]


def _gate_row(result: GateResult) -> tuple[str, ...]:
    verdict = result.verdict + (f"; FP32 has {result.reference:.4g}" if result.reference else "")
    numbers = (str(result.samples), f"{result.value:.4g}", f"{result.limit:.4g}")
    return (result.title, result.output, result.on, *numbers, verdict)

"""What the terminal shows. Markup is off, so that users' names stay text."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from planforge.release import wording
from planforge.release.rebuilds import rebuild_account, why_no_default
from planforge.routes.route import Route
from planforge.runtime.manifest import Estimate, GateResult, Manifest, Serving
from planforge.tuning.trials.results import Trial

_DEFAULT = "the default route, in FP32"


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
    """A line for each finished trial."""

    def note(self, text: str) -> None:
        print(text, flush=True)

    def finished(self, trial: Trial, route: Route, reused: bool) -> None:
        latency = f"{trial.latency_ms:9.3f} ms" if trial.latency_ms else " " * 12
        took = "reused" if reused else f"{trial.seconds:4.0f} s"
        if point := trial.serving:
            latency = f"{wording.rate(point.samples_per_second):>9}/s"
        line = f"{trial.index + 1:3} {trial.status:10} {latency} {took}  {route!r}"
        self.note(line + " (a draft)" * trial.draft)
        if point:
            self.note(f"    at {point.place}, p99 {wording.rate(point.p99_ms)} ms")
        if trial.message:
            self.note(f"    {' '.join(trial.message.split())[:400]}")
        if trial.crowded:
            self.note("    another process was using the GPU, so this may be far too slow")


def print_summary(manifest: Manifest, folder: Path) -> None:
    changes, rebuilt = Route(manifest.changes), rebuild_account(manifest)
    backend, latency, gain = manifest.backend, manifest.latency_ms, manifest.speedup
    tuned = f"{latency.tuned:.3f} ms"
    if manifest.objective == "throughput":
        tuned += f", {manifest.samples_per_second:,.0f} samples/s"
    elif manifest.objective != "median":
        tuned += f" at {manifest.objective}"
    gains = []
    if (plain := manifest.plain) and plain.route:
        gains.append(_gain_row(wording.plain_name(plain), plain.speedup, plain.latency_ms))
    if gain and latency.default and not changes:
        gains.append(("speed-up", "none over the default route, which is what ships"))
    elif gain and latency.default:
        gains.append(_gain_row(_DEFAULT, gain, latency.default))
    if manifest.serving:
        tuned, gains = wording.served(manifest.serving), _serving_rows(manifest, manifest.serving)
    rows = [
        ("release", str(folder)),
        ("backend", f"{backend.name} {backend.versions['runtime']} on {backend.device}"),
        *(("rebuild", line) for line in rebuilt),
        ("tuned", tuned),
        *gains,
        *([] if latency.default else [("default", why_no_default(manifest))]),
        ("route", repr(changes)),
        ("precision", ", ".join(f"{s:.1%} {name}" for name, s in manifest.precision_share.items())),
    ]
    for reason, count in Counter(one.reason for one in manifest.rejected_finalists).items():
        rows.append(("rejected", f"{count} that ranked higher, as {reason}"))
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
    if any(gate.verdict == "not refuted" for gate in manifest.gates):
        print(f"\n{wording.NOT_REFUTED}")
    if manifest.next_steps:
        print("\nWhat to try next:", *(f"- {step}" for step in manifest.next_steps), sep="\n")


def _serving_rows(manifest: Manifest, serving: Serving) -> list[tuple[str, str]]:
    limit = f", and a p99 of at most {serving.p99_limit_ms:g} ms" if serving.p99_limit_ms else ""
    rows = [("timed", f"with inputs {wording.inputs_from(serving.inputs)}{limit}")]
    if (rival := wording.serving_rival(manifest)) and manifest.plain and serving.plain:
        rows.append(_gain_row(rival, manifest.plain.speedup))
        rows.append(("its best", wording.served(serving.plain)))
    elif not manifest.plain and manifest.speedup and manifest.changes:
        rows.append(_gain_row(_DEFAULT, manifest.speedup))
    return rows


def _gain_row(name: str, gain: Estimate, latency_ms: float | None = None) -> tuple[str, str]:
    rival = name if latency_ms is None else f"{name}, at {latency_ms:.3f} ms"
    interval = f"95% interval {gain.low:.2f} to {gain.high:.2f}"
    return "speed-up", f"{gain.value:.2f}x over {rival} ({interval})"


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
    return (wording.gate_name(result), result.output, result.on, *numbers, verdict)

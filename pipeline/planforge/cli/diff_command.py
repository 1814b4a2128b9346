"""The `diff` command."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer


def diff(
    before: Annotated[Path, typer.Argument(metavar="A", help="A release, or a bare plan.")],
    after: Annotated[Path, typer.Argument(metavar="B", help="The one to judge.")],
    max_slowdown: Annotated[float, typer.Option(min=0, help="As a share of A's latency.")] = 0.05,
    max_accuracy_drop: Annotated[float, typer.Option(min=0, help="In a task's score.")] = 0.01,
    retime: Annotated[bool, typer.Option("--retime", help="Time both here, in turns.")] = False,
    python_a: Annotated[str | None, typer.Option(help="The interpreter for A's runtime.")] = None,
    python_b: Annotated[str | None, typer.Option(help="The interpreter for B's runtime.")] = None,
    device: Annotated[int, typer.Option(help="The CUDA device index.")] = 0,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
) -> None:
    """Compare two releases. Exits with 1 if B is a regression."""
    from planforge.cli.display import print_table
    from planforge.release import diff, diff_timing
    from planforge.runtime.verify import verify

    old, new = (None if path.is_file() else verify(path) for path in (before, after))
    found = list(diff.changes(old, new, max_accuracy_drop)) if old and new else []
    if old and new and not retime:
        found.insert(0, diff.recorded_latency(old, new, max_slowdown))
    else:
        sides = (diff_timing.Side(before, old, python_a), diff_timing.Side(after, new, python_b))
        found.insert(0, diff.retimed_latency(diff_timing.retime(sides, device), max_slowdown))
    count = sum(bool(change.regression) for change in found)
    verdict = f"{count} regression(s)." if count else "No regression."
    verdict += "" if old and new else " A bare plan's accuracy is not known, and was not compared."
    rows = [(change.what, change.before, change.after, change.regression) for change in found]
    header = ("", str(before), str(after), "regression")
    print(f"**{verdict}**\n" if markdown else f"{verdict}\n")
    (_print_markdown if markdown else print_table)(header, rows)
    raise typer.Exit(1 if count else 0)


def _print_markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    def line(cells: Sequence[str]) -> str:
        # Users' names stay text.
        safe = (re.sub(r"[\\|`*_~$\[\]<>&@#\r\n]", lambda m: f"&#{ord(m[0])};", c) for c in cells)
        return f"| {' | '.join(safe)} |"

    print("\n".join((line(header), "|---" * len(header) + "|", *map(line, rows))))

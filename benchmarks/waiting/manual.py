"""The tables that the benchmarks write into the manual."""

from collections.abc import Iterable, Sequence
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/benchmarks.md"


def table(rows: Iterable[Sequence[str]]) -> str:
    """The first row is the header. With no other, there is no table."""
    header, *body = rows
    lines = (header, ["---"] * len(header), *body) if body else ()
    return "".join(f"| {' | '.join(row)} |\n" for row in lines)


def with_part(page: str, writer: str, part: str) -> str:
    mark = f"<!-- written by {writer} -->\n"
    before, _, after = page.split(mark)
    return f"{before}{mark}\n{part}\n{mark}{after}"

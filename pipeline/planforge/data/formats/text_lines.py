"""A .txt file: on each line a text, a pair of texts, or a text and its label."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from planforge.data.formats import label_values, tables, text_files
from planforge.data.settings import DataSettings
from planforge.errors import PlanforgeError

_LINES_TO_JUDGE_BY = 10_000


def read(path: Path, settings: DataSettings) -> Iterator[tuple[str, tables.Record]]:
    first = next((line for line in text_files.lines(path) if line.strip()), "")
    if "\t" in first.strip() and tables.is_header(first.split("\t"), settings.columns):
        return tables.read(path, settings.columns)  # as a spreadsheet saves "tab-delimited text"
    start = [cells for _, cells in itertools.islice(_cells(path), _LINES_TO_JUDGE_BY)]
    columns = list(zip(*start, strict=True))
    if len(columns) == 2 and _is_labelled(path, columns, settings.classes):
        return tables.read_labelled_lines(path, quoted=columns[1][0].startswith('"'))
    return (
        (origin, dict(zip(("text", "pair"), cells, strict=False))) for origin, cells in _cells(path)
    )


def _cells(path: Path) -> Iterator[tuple[str, list[str]]]:
    paired = None
    for number, line in enumerate(text_files.lines(path), 1):
        if cells := line.strip().split("\t") if line.strip() else []:
            origin = f"{path.name}, line {number}"
            paired = len(cells) == 2 if paired is None else paired
            if len(cells) != 1 + paired:
                raise PlanforgeError(
                    f"{origin} has {len(cells) - 1} tabs. In a .txt file every line is one text, "
                    "or every line is two with a tab between them. A table needs a header."
                )
            yield origin, [cell.strip() for cell in cells]


def _is_labelled(path: Path, columns: Sequence[Sequence[str]], classes: Sequence[str]) -> bool:
    names = {name.casefold() for name in classes}

    def is_label(cell: str) -> bool:
        return cell.casefold() in names or label_values.number(cell) is not None

    first, second = (2 * sum(is_label(cell.strip('"')) for cell in c) > len(c) for c in columns)
    if second and not first:
        return True
    # Numbers in front may as well be ids.
    if first or _repeats(columns[0], words=1) or _repeats(columns[1], words=2):
        raise PlanforgeError(
            f"{path.name} starts {columns[0][0][:40]!r}, tab, {columns[1][0][:40]!r}, and one of "
            "its columns looks like labels or ids, not texts. Add a first line that names them, "
            "such as `text`, tab, `label`, or `text`, tab, `text_pair`."
        )
    return False


def _repeats(column: Sequence[str], words: int) -> bool:
    """Whether it is a few short names over and over. Chinese has no spaces, so length counts."""
    distinct = set(column)
    short = all(len(cell.split()) <= words and len(cell.encode()) <= 30 for cell in distinct)
    return short and 2 * len(distinct) <= len(column)

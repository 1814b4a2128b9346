"""CSV, TSV and JSON Lines, as records keyed by what each column means."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from planforge.data.formats import label_values, text_files
from planforge.data.settings import ColumnSettings
from planforge.errors import ConfigError, PlanforgeError, choices
from planforge.io.records import plain

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_USUAL_NAMES = {
    "text": ("text", "sentence", "sentence1", "text_a", "query", "question", "premise"),
    "pair": ("text_pair", "sentence2", "text_b", "passage", "document", "hypothesis"),
    "image": ("image", "image_path", "path", "file", "filename", "file_name"),
    "audio": ("audio", "audio_path", "audio_filepath"),
    "label": ("label", "labels", "class", "target"),
    "group": ("group",),
}
_HEADER_LINES = 30
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|summe|gesamt) ?:?")

Record = dict[str, Any]


class NoHeader(PlanforgeError):
    pass


def read(path: Path, columns: ColumnSettings) -> Iterator[tuple[str, Record]]:
    """Each record with its origin."""
    is_json = path.suffix.lower() in (".jsonl", ".ndjson")
    return _read_json_lines(path, columns) if is_json else _read_delimited(path, columns)


def is_header(names: list[str], columns: ColumnSettings) -> bool:
    """Whether at least two of `names` are those of columns."""
    known = {*itertools.chain(*_USUAL_NAMES.values()), "id", *filter(None, plain(columns).values())}
    return len({*map(_simplified, names)} & {*map(_simplified, known)}) > 1


def _simplified(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().strip('"').strip().lower())


def _roles(names: list[str], columns: ColumnSettings, origin: str) -> dict[str, int] | None:
    """Meaning -> position, or None if this is no header."""
    simple, wanted = [_simplified(name) for name in names], plain(columns)
    taken = {_simplified(name) for name in wanted.values() if name}
    found = {}
    for role, usual in _USUAL_NAMES.items():
        candidates = (
            [_simplified(wanted[role])] if wanted[role] else [n for n in usual if n not in taken]
        )
        if present := [name for name in candidates if name in simple]:
            found[role] = present
    if not found.keys() & {"text", "image", "audio"}:
        return None
    for role, name in wanted.items():
        if name and role not in found:
            problem = f"{origin} has no such column."
            raise ConfigError(f"data.columns.{role}", name, problem, choices(name, names))
    for role, present in found.items():
        if len(present) > 1 or simple.count(present[0]) > 1:
            raise PlanforgeError(
                f"{origin}: more than one column could be the {role} ({', '.join(present)}). "
                f"Give them different names, and name the right one in data.columns.{role}."
            )
    return {role: simple.index(present[0]) for role, present in found.items()}


def _no_header(origin: str, start: str) -> NoHeader:
    return NoHeader(
        f"{origin} names no column of texts or images; it starts {start[:80]!r}. Add a header with "
        "`text` or `image`, or name your column in data.columns.text or data.columns.image."
    )


def _read_json_lines(path: Path, columns: ColumnSettings) -> Iterator[tuple[str, Record]]:
    for number, line in enumerate(text_files.lines(path), 1):
        if line.strip():
            origin = f"{path.name}, line {number}"
            value = text_files.parse_json(line, origin)
            value = {columns.text or "text": value} if isinstance(value, str) else value
            roles = _roles(list(value), columns, origin) if isinstance(value, dict) else None
            if roles is None:
                raise _no_header(origin, line)
            yield origin, {role: list(value.values())[index] for role, index in roles.items()}


def _read_delimited(path: Path, columns: ColumnSettings) -> Iterator[tuple[str, Record]]:
    lines = text_files.lines(path)
    start = list(itertools.islice(lines, _HEADER_LINES))
    skipped, delimiter, names, roles = _find_header(path, start, columns)
    literal = delimiter == "\t" and '"' not in start[skipped - 1]
    return _records(
        path, itertools.chain(start[skipped:], lines), skipped, delimiter, literal, names, roles
    )


def read_labelled_lines(path: Path, quoted: bool) -> Iterator[tuple[str, Record]]:
    """A text, a tab and a label on each line, with no header."""
    roles = {"text": 0, "label": 1}
    return _records(path, text_files.lines(path), 0, "\t", not quoted, list(roles), roles)


def _records(
    path: Path,
    body: Iterable[str],
    skipped: int,
    delimiter: str,
    literal: bool,
    names: list[str],
    roles: dict[str, int],
) -> Iterator[tuple[str, Record]]:
    rows = _split_at_tabs(body) if literal else _split_quoted(body, delimiter, path, skipped)
    stripped = (
        (f"{path.name}, line {skipped + number}", [cell.strip() for cell in cells])
        for number, cells in rows
    )
    filled = ((origin, cells) for origin, cells in stripped if any(cells) and cells != names)
    for origin, cells in _without_total(filled, roles):
        if any(cells[len(names) :]) or len(cells) <= max(roles.values()):
            quote = f"Put a text that holds {delimiter!r} in double quotes"
            fix = "Use CSV for texts that hold tabs or line breaks" if literal else quote
            raise PlanforgeError(
                f"{origin} has {len(cells)} cells, but the header has {len(names)}. {fix}, and "
                "remove lines that are not samples."
            )
        record = {role: cells[index] for role, index in roles.items()}
        # Semicolons come with decimal commas. Elsewhere, "1,2" may be a list of labels.
        if delimiter == ";" and re.fullmatch(r"[+-]?\d+,\d+", record.get("label", "")):
            record["label"] = record["label"].replace(",", ".")
        yield origin, record


def _without_total(
    rows: Iterable[tuple[str, list[str]]], roles: dict[str, int]
) -> Iterator[tuple[str, list[str]]]:
    """A spreadsheet's last row may sum up the others. But "total" is also a word."""
    seen: set[str] = set()
    total = 0.0
    for row, following in itertools.pairwise(itertools.chain(rows, [None])):
        assert row
        origin, cells = row
        own = {role: cells[index] for role, index in roles.items() if index < len(cells)}
        label, first = own.get("label", ""), next(filter(None, cells))
        if following is None and _TOTAL.fullmatch(first):
            sample = own.get("text", own.get("image", own.get("audio", "")))
            is_sum = not label or label_values.number(label) == total
            if sample != first:  # the word stands in another column
                if not sample or label_values.number(sample) is not None:
                    return
            elif "text" not in own or (is_sum and label not in seen):
                return
            elif is_sum or label not in seen:
                raise PlanforgeError(
                    f"{origin} starts with {first!r}, so it may sum up the table. Remove it, or "
                    "move it up if it is a sample."
                )
        seen.add(label)
        total += label_values.number(label) or 0
        yield row


def _find_header(
    path: Path, start: list[str], columns: ColumnSettings
) -> tuple[int, str, list[str], dict[str, int]]:
    """Titles and notes may stand above it."""
    delimiters = "\t,;|" if path.suffix.lower() in (".tsv", ".txt") else ",;\t|"
    for number, line in enumerate(start, 1):
        splits = [(d, next(csv.reader([line[:10_000]], delimiter=d), [])) for d in delimiters]
        delimiter, names = max(splits, key=lambda split: len(split[1]))
        if roles := _roles(names, columns, f"{path.name}, line {number}"):
            return number, delimiter, [name.strip() for name in names], roles
    raise _no_header(path.name, "".join(start[:1]).strip())


def _split_at_tabs(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """In TSV a quote is an ordinary character, unless a spreadsheet has clearly escaped it."""
    for number, line in enumerate(lines, 1):
        cells = line.rstrip("\n").split("\t")
        escaped = (
            re.fullmatch(r'"((?:[^"]|"")*)"', cell) if '""' in cell else None for cell in cells
        )
        yield (
            number,
            [m[1].replace('""', '"') if m else c for m, c in zip(escaped, cells, strict=True)],
        )


def _split_quoted(
    lines: Iterable[str], delimiter: str, path: Path, skipped: int
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(text_files.MAX_LINE)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise PlanforgeError(
            f"{path.name}, line {skipped + number} has a stray or unclosed quote ({error}). "
            'Put the cell in double quotes, and write each quote inside it as "".'
        ) from None

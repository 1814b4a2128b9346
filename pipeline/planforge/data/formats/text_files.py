"""Lines and JSON values from text files as people save them."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from planforge.errors import PlanforgeError

MAX_LINE = 1 << 20  # characters
MAX_NESTING = 32


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with path.open("rb") as stream:
        encoding = json.detect_encoding(stream.read(4))  # UTF-8, unless it is marked otherwise
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as text:
            yield text
    except UnicodeDecodeError as error:
        raise PlanforgeError(
            f"{path.name} starts as {encoding.upper()} text, but is cut short or damaged "
            f"({error.reason}). Save it again, as UTF-8."
        ) from None


def lines(path: Path) -> Iterator[str]:
    """Each line with a plain newline, whatever the file has."""
    with open_text(path) as stream:
        number = 0
        while line := stream.readline(MAX_LINE + 1):
            number += 1
            if len(line) > MAX_LINE:
                raise PlanforgeError(
                    f"{path.name}, line {number} is over the limit of {MAX_LINE} characters. "
                    "Put one sample on each line."
                )
            # Guessing another encoding would turn letters into different ones without a word.
            if re.search("[\0\udc80-\udcff]", line):
                problem = "holds a NUL character" if "\0" in line else "is not UTF-8"
                raise PlanforgeError(
                    f"{path.name}, line {number} {problem}. Save it as UTF-8 text."
                )
            yield line.lstrip("\ufeff").removesuffix("\x1a")


def check_nesting(value: Any, origin: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = (item for item in level if isinstance(item, (dict, list)))
        level = [
            v for item in containers for v in (item.values() if isinstance(item, dict) else item)
        ]
    if level:
        raise too_deep(origin)


def too_deep(origin: str) -> PlanforgeError:
    return PlanforgeError(f"{origin} is nested more than {MAX_NESTING} levels deep. Flatten it.")


def parse_json(text: str, origin: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep(origin) from None
    except ValueError as error:
        raise PlanforgeError(f"{origin} is not valid JSON: {error}.") from None
    check_nesting(value, origin)
    return value

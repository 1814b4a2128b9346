"""Small facts that are slow to find out, remembered between runs."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from planforge.io import records


class FactCache:
    """Losing it costs only time, so a damaged file counts as empty."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._changed = False
        self.entries: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError):
            self.entries = dict(json.loads(path.read_bytes())) if path else {}

    def get(self, key: str) -> Any:
        return self.entries.get(key)

    def put(self, key: str, value: Any) -> None:
        self.entries[key] = records.plain(value)
        self._changed = True

    def save(self) -> None:
        if self._changed and self._path:
            records.write_atomically(self._path, json.dumps(self.entries).encode())
            self._changed = False


def stamp(path: str | Path) -> list[int] | None:
    """Changes when the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]

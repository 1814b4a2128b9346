"""Measurements on disk as soon as they are made, outside the outputs that DVC deletes."""

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path

from planforge.io import records
from planforge.tuning.trials.measurement import Measurement
from planforge.variants.variant import Variant


class Journal:
    """A later line replaces an earlier one with the same key. The caller holds the file's lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._measurements: dict[str, Measurement] = {}
        content = path.read_bytes() if path.exists() else b""
        whole = content[: content.rfind(b"\n") + 1]  # a kill or a full disk can tear the last line
        if whole != content:
            os.truncate(path, len(whole))
        for line in whole.splitlines():
            # A line that a power cut has damaged is a trial to run again.
            with contextlib.suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                self._measurements[entry["key"]] = records.parse(Measurement, entry)

    def get(self, key: str) -> Measurement | None:
        return self._measurements.get(key)

    def timed(self) -> dict[str, Measurement]:
        """Those that were timed in full, on a quiet machine."""
        entries = ((key, m) for key, m in self._measurements.items() if m.latency_ms)
        return {key: m for key, m in entries if not (m.dropped or m.crowded or m.draft)}

    def add(self, key: str, measurement: Measurement) -> None:
        if measurement.variant:  # the rest grows with the model, and is kept with the engine
            shares = Variant((), measurement.variant.precision_share)
            measurement = replace(measurement, variant=shares)
        with self._path.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps({"key": key, **records.plain(measurement)}) + "\n")
            stream.flush()
            os.fsync(stream.fileno())
        self._measurements[key] = measurement

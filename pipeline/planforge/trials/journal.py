"""Measurements on disk as soon as they are made, outside the outputs that DVC deletes."""

import json
import os
from dataclasses import replace
from pathlib import Path

from planforge import records
from planforge.routes.route import Route
from planforge.trials.trial import Measurement


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._measurements: dict[Route, Measurement] = {}
        content = path.read_bytes() if path.exists() else b""
        whole = content[: content.rfind(b"\n") + 1]  # a kill or a full disk can tear the last line
        if whole != content:
            os.truncate(path, len(whole))
        for line in whole.splitlines():
            measurement = records.parse(Measurement, json.loads(line))
            self._measurements[Route(measurement.route)] = measurement

    def get(self, route: Route) -> Measurement | None:
        return self._measurements.get(route)

    def add(self, measurement: Measurement) -> None:
        if measurement.variant:
            measurement = replace(measurement, variant=replace(measurement.variant, node_names=()))
        with self._path.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(records.plain(measurement)) + "\n")
            stream.flush()
            os.fsync(stream.fileno())
        self._measurements[Route(measurement.route)] = measurement

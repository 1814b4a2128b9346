"""An earlier winner: a whole release, or the small file that `planforge save` makes of one."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from planforge.errors import PlanforgeError
from planforge.io import digests, records
from planforge.precision.registry import FLOATS
from planforge.runtime.manifest import Manifest
from planforge.runtime.verify import verify

FORMAT_VERSION = 1
_HEADER = "# A winner saved by `planforge save`. Build it with tune.search=replay and tune.from.\n"


@dataclass(frozen=True)
class Winner:
    backend: str
    route: dict[str, str]
    kept_high: dict[str, str]  # node -> its precision; all others are in the route's
    engine: str | None  # the hash of its files
    release: Path | None = None
    manifest: Manifest | None = None


def read_winner(path: Path) -> Winner:
    if path.is_dir():
        found = verify(path)
        kept = {node: why.partition(":")[0] for node, why in found.kept_high.items()}
        engine = digests.of_value(found.engine_files)
        return Winner(found.backend.name, found.route, kept, engine, path, found)
    try:
        return _parse(path.read_bytes())
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise PlanforgeError(
            f"{path} is not a saved winner: {error}\nFix: write it again with `planforge save`."
        ) from None


def _parse(content: bytes) -> Winner:
    written = yaml.load(content, yaml.BaseLoader)  # all is text to it, `on` and `off` too
    if not isinstance(written, dict) or not isinstance(written.get("backend"), str):
        raise ValueError("it names no backend.")
    if written.get("format_version") != str(FORMAT_VERSION):
        raise ValueError(
            f"its format_version is not {FORMAT_VERSION}; a later one needs an upgrade."
        )
    for key in written.keys() - {"format_version", "backend", "route", "kept_high", "engine"}:
        raise ValueError(f"there is no key {key!r}.")
    route, kept = written.get("route"), written.get("kept_high") or {}
    for key, entries in (("route", route), ("kept_high", kept)):
        if not isinstance(entries, dict) or not all(isinstance(v, str) for v in entries.values()):
            raise ValueError(f"`{key}` must map names to single values.")
    for node, level in kept.items():
        if level not in FLOATS:
            raise ValueError(f"node {node!r} cannot be kept in {level!r}.")
    return Winner(written["backend"], dict(route or {}), kept, written.get("engine"))


def save_winner(release: Path, path: Path) -> None:
    verify(release)
    winner = read_winner(release)
    if path.exists() and not path.read_bytes().startswith(_HEADER.encode()[:30]):
        raise PlanforgeError(f"{path} exists and is not a saved winner. Name another file.")
    fields = {k: getattr(winner, k) for k in ("backend", "engine", "route", "kept_high")}
    text = yaml.safe_dump({"format_version": FORMAT_VERSION, **fields}, sort_keys=False)
    records.write_atomically(path, (_HEADER + text).encode())

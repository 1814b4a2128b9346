"""An ONNX file, in the project or on the hub."""

import functools
import posixpath
import shutil
from pathlib import Path

from planforge import hub
from planforge.errors import PlanforgeError
from planforge.graph import files
from planforge.graph.reference import Reference
from planforge.io import digests
from planforge.locating import Locate
from planforge.sources.settings import ModelSettings
from planforge.sources.source import Source


def fetch(settings: ModelSettings, locate: Locate, scratch: Path) -> Source:
    assert settings.path
    if settings.repo:
        path = download(settings.repo, settings.revision, settings.path, scratch)
        origin = {"repo": settings.repo, "revision": str(settings.revision), "file": settings.path}
    else:
        path = locate(settings.path)
        origin = {"file": path.name}
    model = files.load(path)
    for side in () if settings.repo else files.side_files(model):
        locate(posixpath.join(posixpath.dirname(settings.path), side))
    files.check_side_files(model, path.parent)
    run = functools.partial(Reference(path).run, what="a generated input")
    return Source(model, run, {**origin, "sha256": digests.of_file(path)})


def download(repo: str, revision: str | None, filename: str, scratch: Path) -> Path:
    path = hub.download(repo, revision, filename)
    sides = files.side_files(files.load(path))
    if not sides:
        return path
    # The hub's cache is made of links, which ONNX refuses to follow for side files.
    for name in (path.name, *sides):
        if not (scratch / name).resolve().is_relative_to(scratch.resolve()):
            raise PlanforgeError(f"{filename} names weights outside its folder: {name}.")
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        fetched = hub.download(repo, revision, posixpath.join(posixpath.dirname(filename), name))
        shutil.copyfile(fetched, scratch / name)
    return scratch / path.name

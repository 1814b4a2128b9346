"""Adding a release to a model repository."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from planforge.backends.registry import declared
from planforge.errors import PlanforgeError
from planforge.io import folders, records
from planforge.release.triton import python_backend
from planforge.release.triton.config_file import config_text
from planforge.runtime.verify import verify

_HEADER = "# Written by `planforge triton`, and anew for each version. Put edits in its --config.\n"


def add_model(
    release: Path,
    repository: Path,
    name: str | None,
    version: int,
    settings: Path | None,
    key: Path | None,
    note: Callable[[str], None],
    *,
    raw: bool = False,
    loader: bool = False,
) -> Path:
    """Returns the model's folder. Nothing is written unless all is in order."""
    manifest = verify(release, key)
    name = manifest.target if name is None else name
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise PlanforgeError(f"{name!r} cannot name a model. Use letters, digits, _, - and dots.")
    folder, config = repository / name / str(version), repository / name / "config.pbtxt"
    if folder.resolve().is_relative_to(release.resolve()):
        raise PlanforgeError(f"{repository} is inside the release. Name a folder elsewhere.")
    if folder.exists():
        raise PlanforgeError(f"{folder} exists. Give another --version, or remove it.")
    if config.exists() and not config.read_bytes().startswith(_HEADER.encode()[:31]):
        raise PlanforgeError(
            f"{config} is not planforge's. Move it away, and pass its settings with --config."
        )
    has_backend = declared(manifest.backend.name).triton is not None
    in_python = raw or loader or manifest.needs_loader or not has_backend
    if in_python:
        text = python_backend.config_text(release, manifest, name, settings, raw, note)
    else:
        plugins = [folder.resolve() / plugin for plugin in manifest.backend.plugins]
        text = config_text(release, manifest, name, settings, plugins, note)
    with folders.atomic(folder) as partial:
        if in_python:
            python_backend.write_version(release, raw, partial)
        else:
            for file in (*manifest.engine_files, *manifest.backend.plugins):
                (partial / file).parent.mkdir(exist_ok=True)
                shutil.copyfile(release / file, partial / file)
        _note_other_kinds(folder, partial, note)
        records.write_atomically(config, (_HEADER + text).encode())
    if serving := manifest.serving:
        note(
            f"It was tuned at {serving.place}, with a p99 of {serving.p99_ms:.3g} ms. "
            "Triton's queue and the network add to that."
        )
    return folder.parent


def _note_other_kinds(folder: Path, written: Path, note: Callable[[str], None]) -> None:
    """All versions of a model share one config."""

    def kind(version: Path) -> dict[str, bytes]:
        files = (file for file in version.glob("model.*") if len(file.suffixes) == 1)
        return {file.name: file.read_bytes() if file.suffix == ".py" else b"" for file in files}

    for other in sorted(folder.parent.iterdir()):
        if other.name.isdigit() and kind(other) != kind(written):
            note(
                f"Version {other.name} is another kind of model, and does not work with the new "
                "config. Remove it, or add its release again under another --name."
            )

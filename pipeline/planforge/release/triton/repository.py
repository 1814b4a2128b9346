"""Adding a release to a model repository."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from planforge.errors import PlanforgeError
from planforge.io import folders, records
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
    plugins = [folder.resolve() / plugin for plugin in manifest.backend.plugins]
    text = config_text(release, manifest, name, settings, plugins, note)
    with folders.atomic(folder) as partial:
        for file in manifest.files:
            if file in manifest.engine_files or file in manifest.backend.plugins:
                (partial / file).parent.mkdir(exist_ok=True)
                shutil.copyfile(release / file, partial / file)
        records.write_atomically(config, (_HEADER + text).encode())
    return folder.parent

"""Adding a release to a model repository."""

import re
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from planforge.backends.protocol import ONNX_FILE, PLAN_FILE
from planforge.errors import PlanforgeError
from planforge.io import folders, records
from planforge.release.triton.config_file import config_text
from planforge.runtime.manifest import Manifest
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
    _check_servable(manifest)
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
            if file.startswith((ONNX_FILE, PLAN_FILE)) or file in manifest.backend.plugins:
                (partial / file).parent.mkdir(exist_ok=True)
                shutil.copyfile(release / file, partial / file)
        records.write_atomically(config, (_HEADER + text).encode())
    if manifest.backend.name == "tensorrt":
        _tell_server_options(manifest, plugins, note)
    return folder.parent


def _check_servable(manifest: Manifest) -> None:
    if manifest.backend.name not in ("tensorrt", "ort_cuda", "ort_cpu"):
        raise PlanforgeError(
            f"Triton has no backend for {manifest.backend.name}. Build with backend=tensorrt."
        )
    if manifest.knobs.get("strip_weights") == "on":
        raise PlanforgeError(
            "this plan has no weights, and Triton would run it unfilled. "
            "Build with backend.options.strip_weights=off."
        )


def _tell_server_options(
    manifest: Manifest, plugins: list[Path], note: Callable[[str], None]
) -> None:
    version = manifest.backend.versions["runtime"]
    if manifest.knobs.get("version_compatible") == "on":
        note("Start Triton with --backend-config=tensorrt,version-compatible=true")
    else:
        note(f"The Triton that serves this must have TensorRT {version}.")
    if plugins:
        option = "--backend-config=tensorrt,plugins=" + ";".join(map(str, plugins))
        note(f"Start Triton with {shlex.quote(option)}")

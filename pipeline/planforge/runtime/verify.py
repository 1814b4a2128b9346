"""Checks that come before an engine is deserialized, because a plan holds executable code."""

import warnings
from pathlib import Path

from planforge.backends.protocol import ONNX_FILE, PLAN_FILE, Platform
from planforge.errors import PlanforgeError
from planforge.io import digests
from planforge.runtime.manifest import MANIFEST_FILE, Manifest, parse_manifest
from planforge.runtime.signed_envelope import SIGNATURE_FILE, check_signature


def verify(folder: Path, key: Path | None = None) -> Manifest:
    """The manifest, once the folder is found to hold exactly the files that it lists.

    With `key`, a public key's file, the signature is checked before the manifest is even parsed.
    """
    path = folder / MANIFEST_FILE
    if not path.is_file():
        raise PlanforgeError(f"{folder} is not a release: it has no {MANIFEST_FILE}.")
    content = path.read_bytes()
    own = {MANIFEST_FILE, *[SIGNATURE_FILE] * bool(check_signature(folder, content, key))}
    manifest = parse_manifest(content, path)
    entries = (entry for entry in folder.rglob("*") if entry.is_symlink() or not entry.is_dir())
    present = {entry.relative_to(folder).as_posix() for entry in entries} - own
    problems = [f"{name} is not in the manifest" for name in sorted(present - set(manifest.files))]
    for name in dict.fromkeys((*manifest.files, *manifest.backend.plugins)):
        if "\0" in name or not (folder / name).resolve().is_relative_to(folder.resolve()):
            problems.append(f"{name} leads outside the release")
        elif name not in present or not (folder / name).is_file():
            problems.append(f"{name} is missing")
        elif digests.of_file(folder / name) != manifest.files.get(name):
            problems.append(f"{name} has changed")
    if not {ONNX_FILE, PLAN_FILE} & set(manifest.files):
        problems.append("the manifest lists no engine")
    if problems:
        raise PlanforgeError(
            f"{folder} is not the release that was validated: {'; '.join(problems)}. "
            "Copy it again, or restore it with `dvc checkout`."
        )
    return manifest


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".") if part.isdigit())


def check_compatible(manifest: Manifest, here: Platform) -> None:
    built, knobs = manifest.backend, manifest.knobs
    theirs, ours = _numbers(built.versions["runtime"]), _numbers(here.versions["runtime"])
    if not built.name.startswith("tensorrt"):
        # A graph is not tied to a version, and the runtime refuses what it lacks. Refusing here
        # would shut out Python 3.10, whose last ONNX Runtime is older than any that builds.
        if ours[:2] < theirs[:2]:
            warnings.warn(
                f"this release was validated on ONNX Runtime {built.versions['runtime']}, and this "
                f"is the older {here.versions['runtime']}. Check it with `planforge verify --run`.",
                stacklevel=3,
            )
        return
    version_fits = ours >= theirs if knobs.get("version_compatible") == "on" else ours == theirs
    capability = _numbers(here.compute_capability or "0")
    if built.name == "tensorrt_rtx":
        gpu_fits = bool(here.compute_capability)  # its runtime checks the plan's list of targets
    elif knobs.get("hardware_compatibility") == "ampere_plus":
        gpu_fits = capability >= (8, 0)
    else:
        gpu_fits = here.compute_capability == built.compute_capability
    if not (version_fits and gpu_fits):
        product = "TensorRT-RTX" if built.name == "tensorrt_rtx" else "TensorRT"
        raise PlanforgeError(
            f"built for {product} {built.versions['runtime']} on compute capability "
            f"{built.compute_capability}, this is {here.versions['runtime']} on "
            f"{here.compute_capability or 'no GPU'}. Build the release again on this platform."
        )

"""Checks that come before an engine is deserialized, because a plan holds executable code."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from planforge.backends.protocol import Platform
from planforge.backends.registry import declared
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
    if declared(manifest.backend.name).engine_file not in manifest.files:
        problems.append("the manifest lists no engine")
    if problems:
        raise PlanforgeError(
            f"{folder} is not the release that was validated: {'; '.join(problems)}. "
            "Copy it again, or restore it with `dvc checkout`."
        )
    return manifest


def verified_content(folder: Path, manifest: Manifest, names: Iterable[str]) -> dict[str, bytes]:
    """Of those files that the release has, so that they are not read again after the check."""
    content = {name: (folder / name).read_bytes() for name in names if name in manifest.files}
    for name, data in content.items():
        if hashlib.sha256(data).hexdigest() != manifest.files[name]:
            raise PlanforgeError(f"{folder / name} changed while it was loaded. Load it again.")
    return content


def check_compatible(manifest: Manifest, here: Platform) -> None:
    declared(manifest.backend.name).check_compatible(
        manifest.backend.platform, manifest.knobs, here
    )

"""`planforge verify`, which also works where only the loader is installed."""

from pathlib import Path

from planforge.runtime.self_test import self_test
from planforge.runtime.signed_envelope import SIGNATURE_FILE
from planforge.runtime.verify import verify


def verify_and_tell(folder: Path, key: Path | None, run: bool, device: int) -> None:
    manifest = verify(folder, key)
    print(f"{folder}: all {len(manifest.files)} files match the manifest.")
    if key:
        print(f"It is signed by the key in {key}.")
    elif (folder / SIGNATURE_FILE).exists():
        print("Its signature was not checked. Give --key to check it.")
    if run:
        error = self_test(folder, key, device)
        found = f"within {error:.2g} of" if error else "identical to"
        print(f"It runs here, and its outputs are {found} those recorded at validation.")

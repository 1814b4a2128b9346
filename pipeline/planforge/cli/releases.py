"""Commands that check and sign releases."""

from pathlib import Path
from typing import Annotated

import typer


def verify(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Check that a release holds exactly the files that its manifest lists."""
    from planforge.runtime.verify import verify as verify_release

    manifest = verify_release(folder)
    print(f"{folder}: all {len(manifest.files)} files match the manifest.")


COMMANDS = (verify,)

"""Running DVC and git."""

import os
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from planforge.errors import PlanforgeError


def _environment() -> dict[str, str]:
    """The stages' command must be this installation's, whether or not it is activated."""
    scripts = (sysconfig.get_path("scripts"), str(Path(sys.argv[0]).parent.absolute()))
    path = os.pathsep.join((scripts[0], os.environ.get("PATH", ""), scripts[1]))
    return {**os.environ, "PATH": path, "DVC_NO_ANALYTICS": "1"}


def dvc_repro(arguments: Sequence[str]) -> int:
    if override := next((a for a in arguments if "=" in a and not a.startswith("-")), None):
        raise PlanforgeError(
            f"`build` takes no overrides, such as {override}. Write the setting in params.yaml or "
            "conf/, or pass it to `dvc exp run -S`."
        )
    command = [sys.executable, "-m", "dvc", "repro", *arguments]
    return subprocess.run(command, env=_environment(), check=False).returncode


def run(program: str, folder: Path, *arguments: str) -> str:
    command = [sys.executable, "-m", "dvc"] if program == "dvc" else [program]
    try:
        done = subprocess.run(
            [*command, *arguments],
            cwd=folder,
            env=_environment(),
            capture_output=True,
            text=True,
            check=False,
        )
    except FileNotFoundError:
        raise PlanforgeError(f"{program} is not installed. Install it and try again.") from None
    if done.returncode:
        raise PlanforgeError(f"`{program} {' '.join(arguments)}` failed: {done.stderr.strip()}")
    return done.stdout.strip()

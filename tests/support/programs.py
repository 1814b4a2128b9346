"""Programs that some tests need. `.ci/run` installs them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def require(name):
    """The program's path. Skips the test, with the reason, if it is absent."""
    tools = os.environ.get("PLANFORGE_TEST_TOOLS") or str(Path(sys.prefix, "tools", "bin"))
    path = shutil.which(name, path=tools) or shutil.which(name)
    # A version manager's shim may be there without the program.
    if not path or subprocess.run([path, "--version"], capture_output=True).returncode:
        pytest.skip(f"needs {name}, on PATH or in $PLANFORGE_TEST_TOOLS")
    return path

"""The `planforge` script. A deployment has no build dependencies, and so only `verify`."""

import argparse
import importlib.util
import sys
from pathlib import Path

from planforge.cli.reporting import run_and_exit


def main() -> None:
    run_and_exit(_run)


def _run() -> None:
    """The imports are in here, where Ctrl-C is handled."""
    if sys.version_info[:2] > (3, 10) and importlib.util.find_spec("typer"):
        from planforge.cli.main import main as whole

        return whole()
    lack = "Only `verify` works here. The rest needs Python 3.11 and planforge's dependencies."
    if sys.argv[1:2] != ["verify"]:
        sys.exit(lack)
    parser = argparse.ArgumentParser("planforge verify", description="Check a release.")
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--key", type=Path, help="A public key that must have signed it.")
    parser.add_argument("--run", action="store_true", help="Also run its synthetic input.")
    parser.add_argument("--device", type=int, default=0, help="The CUDA device index.")
    options = parser.parse_args(sys.argv[2:])
    from planforge.cli.verifying import verify_and_tell

    return verify_and_tell(**vars(options))

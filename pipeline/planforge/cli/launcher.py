"""The `planforge` script. A deployment has no build dependencies, and so few commands."""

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
    command = sys.argv[1] if sys.argv[1:] else ""
    if command not in ("verify", "predict"):
        sys.exit(
            "Only `verify` and `predict` work here. The rest needs Python 3.11 and planforge's "
            "dependencies."
        )
    parser = argparse.ArgumentParser(f"planforge {command}")
    parser.add_argument("folder", type=Path, metavar="RELEASE")
    parser.add_argument("--key", type=Path, help="A public key that must have signed it.")
    parser.add_argument("--device", type=int, default=0, help="The CUDA device index.")
    if command == "verify":
        from planforge.cli.verifying import verify_and_tell

        parser.add_argument("--run", action="store_true", help="Also run its synthetic input.")
        return verify_and_tell(**vars(parser.parse_args(sys.argv[2:])))
    from planforge.cli.predicting import predict_and_print

    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="A text or a file, or `-`.")
    parser.add_argument("--query", help="A query or question to pair with each text.")
    return predict_and_print(**vars(parser.parse_intermixed_args(sys.argv[2:])))

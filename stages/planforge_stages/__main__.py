"""`planforge-stage STAGE [NAME]`, the command behind every stage of dvc.yaml."""

import importlib
import sys

from planforge.cli.reporting import run_and_exit
from planforge.project.workspace import Workspace

STAGES = ("compose", "export", "prepare", "calibrate", "tune", "validate", "serialize")


def main() -> None:
    stage, *names = sys.argv[1:] or [""]
    if stage not in STAGES or len(names) != (stage != "compose"):
        sys.exit(f"usage: planforge-stage {'|'.join(STAGES)} [NAME]. `dvc repro` runs it for you.")
    module = importlib.import_module(f"planforge_stages.{stage}")
    run_and_exit(lambda: module.run(Workspace(), *names))


if __name__ == "__main__":
    main()

"""`planforge-stage STAGE [NAME]`, the command behind every stage of dvc.yaml."""

import importlib
import sys

from planforge.cli.reporting import run_and_exit

STAGES = ("compose", "export", "prepare", "calibrate", "tune", "validate", "serialize")


def main() -> None:
    stage, *names = sys.argv[1:] or [""]
    if stage not in STAGES or len(names) != (stage != "compose"):
        sys.exit(f"usage: planforge-stage {'|'.join(STAGES)} [NAME]. `dvc repro` runs it for you.")
    run_and_exit(lambda: _run(stage, *names))


def _run(stage: str, *names: str) -> None:
    # Imported here, where Ctrl-C is handled.
    from planforge.project import code_reads
    from planforge.project.workspace import Workspace

    workspace = Workspace()
    try:
        module = importlib.import_module(f"planforge_stages.{stage}")
        with code_reads.recorded(workspace, print, stage, *names):
            module.run(workspace, *names)
    finally:
        if stage == "serialize" and workspace.lost_release(*names):
            release = workspace.release(*names).as_posix()
            print(
                f"DVC removed the last release when this stage began. `dvc checkout {release}` "
                "brings it back.",
                file=sys.stderr,
            )


if __name__ == "__main__":
    main()

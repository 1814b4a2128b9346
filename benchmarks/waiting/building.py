"""`planforge init` and `dvc repro`, cold and timed stage by stage."""

import argparse
import json
import os
import re
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

import yaml

from .exports import exported
from .workloads import WORKLOADS, Workload

Wait = dict[str, Any]
WAIT_FILE = "wait.json"  # beside a project, once it has its release


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, help="holds imagenet-1000/ and sst2/dev.tsv")
    parser.add_argument("--models", type=Path, help="where the exports are kept")
    parser.add_argument("--python", help="the interpreter that has TensorRT")
    parser.add_argument("--work", type=Path, help="keeps the projects; not in a git repository")


def folder_of(name: str, backend: str, work: Path) -> Path:
    return work.resolve() / f"{backend}-{name}"


def environment(folder: Path) -> dict[str, str]:
    path = os.pathsep.join((sysconfig.get_path("scripts"), os.environ["PATH"]))
    own = {"PATH": path, "PLANFORGE_CACHE_DIR": str(folder / "cache"), "PYTHONUNBUFFERED": "1"}
    return os.environ | own


def init_command(
    workload: Workload, backend: str, options: argparse.Namespace, folder: Path
) -> list[Any]:
    """Makes `folder`, and whatever the command reads."""
    if folder.exists():
        raise SystemExit(f"{folder} exists, so the build would not be cold. Delete it.")
    model = exported(workload.model, options.models.resolve()) / "model.onnx"
    folder.mkdir(parents=True)
    files = ["--model", model, "--data", workload.samples(options.data.resolve(), folder)]
    overrides = [f"backend={backend}", *workload.overrides()]
    if options.python and backend == "tensorrt":
        overrides.append(f"backend.python={options.python}")
    return ["planforge", "init", folder / "project", *files, *overrides]


def build(
    name: str, backend: str, options: argparse.Namespace, folder: Path, own: Workload | None = None
) -> Wait:
    """The project is `folder/project`. A workload that is not listed is given as `own`."""
    init = init_command(own or WORKLOADS[name], backend, options, folder)
    project = folder / "project"
    starts = {"init": time.monotonic()}
    subprocess.run(init, env=environment(folder), check=True)
    starts["compose"] = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "dvc", "repro"],
        cwd=project,
        env=environment(folder),
        stdout=subprocess.PIPE,
        text=True,
    ) as dvc:
        for line in dvc.stdout:
            print(f"{time.monotonic() - starts['init']:6.1f} {line}", end="", flush=True)
            if stage := re.match(r"Running stage '(\w+)", line):
                starts.setdefault(stage[1], time.monotonic())
    if dvc.returncode:
        raise SystemExit(f"{name} on {backend} failed.")
    ends = [*list(starts.values())[1:], time.monotonic()]
    manifest = json.loads((project / "releases/main/manifest.json").read_bytes())
    wait = {
        "workload": name,
        "backend": manifest["backend"],
        "seconds": {s: round(end - starts[s], 1) for s, end in zip(starts, ends, strict=True)},
        "trials": len((project / "build/main/trials.jsonl").read_bytes().splitlines()),
        "route": manifest["changes"],
        "latency_ms": manifest["latency_ms"]["tuned"],
        "plain_ms": (manifest["plain"] or {}).get("latency_ms"),
    }
    (folder / WAIT_FILE).write_text(json.dumps(wait))
    return wait


def earlier_wait(folder: Path) -> Wait | None:
    """Of a project that another run has finished."""
    file = folder / WAIT_FILE
    return json.loads(file.read_bytes()) if file.exists() else None


def build_target(project: Path, target: str, overrides: dict[str, Any]) -> None:
    """Adds the target to a built project, or changes it."""
    file = project / "params.yaml"
    params = yaml.safe_load(file.read_bytes())
    params["targets"][target] = (params["targets"].get(target) or {}) | overrides
    file.write_text(yaml.safe_dump(params, sort_keys=False))
    command = [sys.executable, "-m", "dvc", "repro", f"serialize@{target}"]
    subprocess.run(command, cwd=project, env=environment(project.parent), check=True)

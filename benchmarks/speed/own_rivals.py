"""planforge at other settings than its defaults, as further targets of a workload's project."""

import subprocess
import sys
from typing import Any

import yaml
from benchmarks.waiting import building

from planforge.project.workspace import Workspace
from planforge.routes.route import Route
from planforge.runtime.verify import verify

_WITH_FP16 = (("tensorrt", "vit-b32"),)


def build(workspace: Workspace, workload: str, long_seconds: float | None) -> dict[str, str]:
    """Each rival's target. Call it while no other worker holds the device."""
    manifest, targets = verify(workspace.release("main")), {}
    if (manifest.backend.name, workload) in _WITH_FP16:
        is_fp16 = manifest.changes.get("precision") == "fp16"
        target = "main" if is_fp16 else _built(workspace, "fp16", {"precision": "fp16"})
        targets["planforge with `precision=fp16`"] = target
    if long_seconds:
        budget = {"tune.budget.trials": None, "tune.budget.seconds": long_seconds}
        target = _built(workspace, "long", {"space": "thorough", "set": budget})
        targets["planforge with `space=thorough`"] = target
    return targets


def describe(workspace: Workspace, target: str) -> str:
    """How long its search was, and where its route differs from the release's."""
    ours, theirs = (verify(workspace.release(name)).changes for name in ("main", target))
    trials = len(workspace.target(target).trials.read_bytes().splitlines())
    added = Route({knob: value for knob, value in theirs.items() if ours.get(knob) != value})
    parts = [f"{trials} trials", *[f"with `{added!r}`"] * bool(added)]
    return ", ".join(parts + [f"without `{knob}`" for knob in ours if knob not in theirs])


def _built(workspace: Workspace, target: str, overrides: dict[str, Any]) -> str:
    file = workspace.root / "params.yaml"
    params = yaml.safe_load(file.read_bytes())
    params["targets"][target] = {"export": "main", **overrides}
    file.write_text(yaml.safe_dump(params, sort_keys=False))
    command = [sys.executable, "-m", "dvc", "repro", f"serialize@{target}"]
    environment = building.environment(workspace.root.parent)
    subprocess.run(command, cwd=workspace.root, env=environment, check=True)
    return target

"""planforge at other settings than its defaults, as further targets of a workload's project."""

from pathlib import Path

from benchmarks.waiting import building

from planforge.project.workspace import Workspace
from planforge.routes.route import Route
from planforge.runtime.verify import verify

_WITH_FP16 = (("tensorrt", "vit-b32"),)


def build(workspace: Workspace, workload: str) -> dict[str, Path]:
    """Each rival's release. Call it while no other worker holds the device."""
    manifest = verify(workspace.release("main"))
    if (manifest.backend.name, workload) not in _WITH_FP16:
        return {}
    target = "main" if manifest.changes.get("precision") == "fp16" else "fp16"
    if target != "main":
        building.build_target(workspace.root, target, {"export": "main", "precision": "fp16"})
    return {"planforge with `precision=fp16`": workspace.release(target)}


def differences(ours: Path, theirs: Path) -> str:
    """Where the second release's route differs from the first's."""
    one, other = verify(ours).changes, verify(theirs).changes
    added = Route({knob: value for knob, value in other.items() if one.get(knob) != value})
    parts = [f"with `{added!r}`"] * bool(added)
    parts += [f"without `{knob}`" for knob in one if knob not in other]
    return ", ".join(parts) or "the same route"

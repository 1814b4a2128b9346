import contextlib

from planforge.accuracy import sample_counts
from planforge.accuracy.settings import GateSettings
from planforge.data.prepare import prepare
from planforge.errors import PlanforgeError
from planforge.graph import gpu_reference
from planforge.io import folders
from planforge.project.local_gpu import local_gpu
from planforge.project.slices import PrepareSlice, ValidateSlice, read_slice
from planforge.project.user_files import UserFiles
from planforge.project.workspace import Workspace
from planforge.validation.dry_run import DryRun


def run(workspace: Workspace, name: str) -> None:
    config = read_slice(PrepareSlice, workspace.slice("prepare", name))
    locate, export = UserFiles(workspace).locator(config.files), workspace.export(name)
    gates = _gates(workspace, name)
    dry_run = DryRun(gates, export.facts().signature, print)
    dry_run.check()
    gpu = gpu_reference.allowed(local_gpu(workspace))
    with gpu, folders.atomic(workspace.samples(name)) as folder:
        sets = prepare(config.data, locate, export, folder, dry_run.check)
    print("samples: " + ", ".join(f"{facts.samples} {kind}" for kind, facts in sets.items()))
    for target, gate in gates.items():
        if why := sample_counts.too_few_samples("int8", gate, sets["acceptance"]):
            print(f"{target}: nothing below FP16 can ship; {why}")


def _gates(workspace: Workspace, export: str) -> dict[str, GateSettings]:
    """By target. They are no dependency of this stage, so editing one does not rerun it."""
    gates = {}
    for path in sorted((workspace.slices / "validate").glob("*.json")):
        with contextlib.suppress(PlanforgeError):  # the target's backend does not work here
            config = read_slice(ValidateSlice, path)
            if config.export == export:
                UserFiles(workspace).locator(config.files)  # lets Python find the metrics
                gates[path.stem] = config.gate
    return gates

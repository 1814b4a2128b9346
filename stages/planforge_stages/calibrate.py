from planforge.graph import gpu_reference
from planforge.io import folders
from planforge.precision.calibration.calibrate import run_calibration
from planforge.project.local_gpu import local_gpu
from planforge.project.slices import CalibrateSlice, read_slice
from planforge.project.workspace import Workspace


def run(workspace: Workspace, name: str) -> None:
    config = read_slice(CalibrateSlice, workspace.slice("calibrate", name))
    export, samples = (
        workspace.export(config.export),
        workspace.sample_set(config.export, "calibration"),
    )
    with gpu_reference.allowed(local_gpu(workspace)):
        calibration = run_calibration(export, samples, config.precision, config.dialect, print)
    with folders.atomic(workspace.target(name).calibration) as folder:
        calibration.write(folder)

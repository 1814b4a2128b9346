from planforge import folders
from planforge.precision.calibrate import calibrate
from planforge.project.slices import CalibrateSlice, read_slice
from planforge.project.workspace import Workspace


def run(workspace: Workspace, name: str) -> None:
    config = read_slice(CalibrateSlice, workspace.slice("calibrate", name))
    samples = workspace.sample_set(config.export, "calibration")
    statistics = calibrate(workspace.export(config.export), samples)
    with folders.atomic(workspace.target(name).calibration) as folder:
        statistics.write(folder)
    print(f"ranges of {len(statistics.peaks)} tensors over {statistics.samples} samples")

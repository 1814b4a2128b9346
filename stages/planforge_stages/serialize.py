import sys
from pathlib import Path

from planforge.cli.display import print_summary
from planforge.io import records
from planforge.precision.sensitivity.ladder import read_ladders
from planforge.project.slices import SerializeSlice, read_slice
from planforge.project.workspace import Workspace
from planforge.release.plots import write_plots
from planforge.release.writing import Results, write_release
from planforge.runtime.recorded_sample import SAMPLE_FILE
from planforge.tuning.trials.results import Shortlist, Verdict, read_trials


def run(workspace: Workspace, name: str) -> None:
    config = read_slice(SerializeSlice, workspace.slice("serialize", name))
    folder, release = workspace.target(name), workspace.release(name)
    results = Results(
        folder.finalists,
        records.read(Shortlist, folder.shortlist),
        records.read(Verdict, folder.verdict),
        folder.path / SAMPLE_FILE,
        read_trials(folder.trials),
        read_ladders(folder.finalists),
    )
    local = (workspace.root.resolve(), workspace.home, workspace.cache, Path(sys.prefix))
    manifest = write_release(release, config.release, config.origin, results, local)
    write_plots(folder.path / "plots", results.trials)
    print_summary(manifest, release)

import functools
import sys
from pathlib import Path

from planforge.cli.display import print_summary
from planforge.data.prepare import PREPARATION_FOLDER
from planforge.io import records
from planforge.precision.sensitivity.ladder import read_ladders
from planforge.project.slices import SerializeSlice, read_slice
from planforge.project.workspace import Workspace
from planforge.release import processing_files
from planforge.release.plots import write_plots
from planforge.release.writing import Results, write_release
from planforge.runtime.recorded_sample import SAMPLE_FILE
from planforge.tuning.trials.results import Shortlist, Verdict, read_trials


def run(workspace: Workspace, name: str) -> None:
    config = read_slice(SerializeSlice, workspace.slice("serialize", name))
    folder, release = workspace.target(name), workspace.release(name)
    shortlist = records.read(Shortlist, folder.shortlist)
    add_processing = functools.partial(
        processing_files.write,
        workspace.samples(config.export) / PREPARATION_FOLDER,
        workspace.sample_set(config.export, "selection").facts(),
        config.gate,
        shortlist.signature,
    )
    results = Results(
        folder.finalists,
        shortlist,
        records.read(Verdict, folder.verdict),
        folder.path / SAMPLE_FILE,
        read_trials(folder.trials),
        read_ladders(folder.finalists),
        add_processing,
    )
    local = (workspace.root.resolve(), workspace.home, workspace.cache, Path(sys.prefix))
    manifest = write_release(release, config.release, config.origin, results, local)
    write_plots(folder.path / "plots", results.trials)
    print_summary(manifest, release)

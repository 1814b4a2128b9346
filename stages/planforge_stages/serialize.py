from planforge import records
from planforge.cli.display import print_summary
from planforge.project.slices import SerializeSlice, read_slice
from planforge.project.workspace import Workspace
from planforge.release.writing import write_release
from planforge.routes.route import Route
from planforge.trials.results import Shortlist, Verdict, read_trials


def run(workspace: Workspace, name: str) -> None:
    config = read_slice(SerializeSlice, workspace.slice("serialize", name))
    folder, release = workspace.target(name), workspace.release(name)
    shortlist = records.read(Shortlist, folder.shortlist)
    verdict = records.read(Verdict, folder.verdict)
    trials = read_trials(folder.trials)
    manifest = write_release(release, config.release, folder.finalists, shortlist, verdict, trials)
    print_summary(manifest, Route(verdict.winner.changes), release)

from planforge.io import records
from planforge.project.slices import ValidateSlice, read_slice
from planforge.project.user_files import UserFiles
from planforge.project.workspace import Workspace
from planforge.tuning.trials.results import Shortlist
from planforge.validation.acceptance import Validation, metrics


def run(workspace: Workspace, name: str) -> None:
    config = read_slice(ValidateSlice, workspace.slice("validate", name))
    # This checks the user's metrics, and lets Python find them.
    UserFiles(workspace).locator(config.files)
    folder = workspace.target(name)
    verdict = Validation(
        config.host,
        config.gate,
        config.deadline_seconds,
        workspace.export(config.export),
        workspace.sample_set(config.export, "acceptance"),
        folder,
        print,
    ).run()
    records.write(folder.verdict, verdict)
    records.write(folder.metrics, metrics(records.read(Shortlist, folder.shortlist), verdict))

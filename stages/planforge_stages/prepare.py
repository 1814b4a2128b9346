from planforge.data.prepare import prepare
from planforge.io import folders
from planforge.project.slices import PrepareSlice, read_slice
from planforge.project.user_files import UserFiles
from planforge.project.workspace import Workspace


def run(workspace: Workspace, name: str) -> None:
    config = read_slice(PrepareSlice, workspace.slice("prepare", name))
    locate = UserFiles(workspace).locator(config.files)
    with folders.atomic(workspace.samples(name)) as folder:
        sets = prepare(config.data, locate, workspace.export(name), folder)
    print("samples: " + ", ".join(f"{facts.samples} {kind}" for kind, facts in sets.items()))

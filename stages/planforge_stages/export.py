from planforge import progress
from planforge.graph.metadata import Export
from planforge.io import folders
from planforge.project.slices import ExportSlice, read_slice
from planforge.project.user_files import UserFiles
from planforge.project.workspace import Workspace
from planforge.sources.export import export


def run(workspace: Workspace, name: str) -> None:
    config = read_slice(ExportSlice, workspace.slice("export", name))
    locate = UserFiles(workspace).locator(config.files)
    with (
        progress.step("exporting the model"),
        folders.atomic(workspace.export(name).folder) as folder,
    ):
        facts = export(config.model, locate, Export(folder), config.image)
    print(f"takes {', '.join(map(str, facts.signature.inputs))}")

from planforge.project.composing import Project
from planforge.project.workspace import Workspace


def run(workspace: Workspace) -> None:
    Project(workspace).compose(print)

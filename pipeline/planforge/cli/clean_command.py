"""The command that clears a project's cache."""

from planforge.errors import PlanforgeError


def clean() -> None:
    """Delete this project's cached trials, engines and timing caches. Releases stay."""
    from planforge.project.workspace import Workspace
    from planforge.tuning.search_cache import clear

    workspace = Workspace()
    if not (workspace.cache.exists() or (workspace.root / "params.yaml").exists()):
        raise PlanforgeError("there is no project here. Run this in the folder with params.yaml.")
    freed, running = clear(workspace.cache)
    print(f"Deleted {freed / 2**20:.1f} MB from {workspace.cache}.")
    if running:
        print(f"Kept the timing caches, and {running} search(es) that are running now.")

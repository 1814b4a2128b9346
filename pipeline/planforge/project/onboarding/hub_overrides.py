"""Overrides that name a repository or a path, made fit to be kept."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from planforge import hub
from planforge.config.params import Overrides
from planforge.project.onboarding import model_files, proposal
from planforge.project.onboarding.model_files import ModelFiles

_PATH = re.compile(
    r"model\.(path|twin|checkpoint)|data\.(path|outputs|annotations|sets\.\w+|tokenizer\.path)"
    r"|space\.route_file|release\.public_key|tune\.from"
)


def settle(
    model: str | None, overrides: Overrides, project: Path
) -> tuple[ModelFiles | None, Overrides]:
    """A branch becomes its commit, and no repository inherits the commit of another."""
    values = {keys: _portable(keys, value, project) for keys, value in overrides.values}
    repo, revision = ("model", "repo"), ("model", "revision")
    has_groups = {"model", "data"} & overrides.groups.keys()
    is_alone = not has_groups and not hub.is_commit(values.get(revision))
    if not model and values.get(repo) and is_alone:  # another way to write --model
        model = "/".join(
            str(values.pop(keys)) for keys in (repo, ("model", "path")) if values.get(keys)
        )
        values.pop(("model", "source"), None)
    files = None
    if model:
        wanted = None if values.get(repo) else values.pop(revision, None)
        files = model_files.find(model, wanted and str(wanted))
    elif "model" not in overrides.groups and values.keys() & {repo, ("model", "path")}:
        # The example's pooling is not this model's. It comes first, so the user's own wins.
        values = {("model", "embedding"): None, **values}
    for section in (("model",), ("data", "tokenizer")):
        name, wanted = (values.get((*section, key)) for key in ("repo", "revision"))
        if name and not hub.is_commit(wanted):
            values[(*section, "revision")] = hub.resolve(name, wanted and str(wanted)).revision
    return files, replace(overrides, values=tuple(values.items()))


def _portable(keys: tuple[str, ...], value: Any, project: Path) -> Any:
    if _PATH.fullmatch(".".join(keys)) and isinstance(value, str) and Path(value).is_absolute():
        return proposal.project_path(Path(value), project)
    return value

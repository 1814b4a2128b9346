"""The GPU that the stages before a build may borrow."""

import json

from planforge.backends import hardware
from planforge.io import records
from planforge.project.workspace import Workspace
from planforge.tuning.target import Host


def local_gpu(workspace: Workspace) -> int | None:
    """One that a target builds on anyway, unless something else is running on it."""
    for file in sorted(workspace.slices.glob("tune/*.json")):
        if target := json.loads(file.read_bytes()).get("target"):
            host = records.parse(Host, target["host"])
            if host.info.dialect.on_gpu and not host.command and not hardware.is_busy(host.device):
                return host.device
    return None

import os

from planforge.cli.display import TuningDisplay
from planforge.graph import gpu_reference
from planforge.io import digests
from planforge.project.local_gpu import local_gpu
from planforge.project.slices import TuneSlice, read_slice
from planforge.project.user_files import UserFiles
from planforge.project.workspace import Workspace
from planforge.tuning.clock import Clock
from planforge.tuning.context import Job, set_up
from planforge.tuning.rebuild import rebuild
from planforge.tuning.tune import search
from planforge.tuning.worker_pool import own_workers
from planforge.workers import lifetime


def run(workspace: Workspace, name: str) -> None:
    if "DVC_ROOT" in os.environ:  # a killed DVC would leave the search running, unseen
        lifetime.end_with_parent()
    config = read_slice(TuneSlice, workspace.slice("tune", name))
    job = Job(
        config.target,
        config.tune,
        config.gate,
        digests.of_value([config.software, config.files]),
        workspace.export(config.export),
        workspace.sample_set(config.export, "calibration"),
        workspace.sample_set(config.export, "selection"),
        workspace.target(name),
        workspace.cache,
        UserFiles(workspace).locator(config.files | config.earlier),
        TuningDisplay(),
        Clock(config.tune.budget.seconds, config.tune.timing),
    )
    with (
        gpu_reference.allowed(local_gpu(workspace)),
        own_workers(config.target.host, config.tune) as workers,
        set_up(job, workers) as context,
    ):
        if config.tune.rebuilds:
            rebuild(context)
        else:
            search(context, config.tune.search)

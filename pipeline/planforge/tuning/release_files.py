"""What a release holds beside a finalist's engine, for its report and for rebuilding it."""

import shutil
from pathlib import Path

from planforge.backends.protocol import Layer
from planforge.graph import files
from planforge.graph.outline import Outline
from planforge.io import records
from planforge.routes.route import Route
from planforge.tuning.trials.runner import Runner
from planforge.workers.client import ENGINE_FAULTS

LAYERS = "layers.json"
OUTLINE = "graph.json"
TIMING_CACHE = "timing.cache"


def layers(runner: Runner, route: Route) -> list[Layer]:
    try:
        return runner.worker.layers(runner.engines.spec(route), runner.workload.feeds[0])
    except ENGINE_FAULTS:  # a report without them is better than no release
        runner.worker.stop()
        return []


def write(folder: Path, runner: Runner, route: Route, default: list[Layer], compiles: bool) -> None:
    records.write(folder / LAYERS, {"default": default, "winner": layers(runner, route)})
    if compiles:
        request = runner.engines.request(route)
        records.write(folder / OUTLINE, Outline.of(files.load(Path(request.graph))))
        if request.timing_cache and Path(request.timing_cache).exists():
            shutil.copyfile(request.timing_cache, folder / TIMING_CACHE)

"""One built project beside its backend's baselines."""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path

from benchmarks.waiting.building import Wait
from benchmarks.waiting.exports import exported
from benchmarks.waiting.workloads import WORKLOADS

from planforge.project.workspace import Workspace
from planforge.runtime.engine import engine_spec
from planforge.runtime.verify import verify
from planforge.search.comparison import speedup
from planforge.workers.client import Worker

from . import own_rivals
from .race import Contender, Race, Rivals
from .results import Entry, Result

_RELEASE = "release"


def measure(folder: Path, wait: Wait, built_before: bool, options: argparse.Namespace) -> Result:
    workspace, name = Workspace(folder / "project"), wait["workload"]
    release = workspace.release("main")
    manifest = verify(release)
    backend = manifest.backend
    model = exported(WORKLOADS[name].model, options.models.resolve()) / "model.onnx"
    (folder / "baselines").mkdir(exist_ok=True)
    releases = own_rivals.build(workspace, name)
    with Worker(backend.name, options.python if backend.name == "tensorrt" else None) as worker:
        spec = engine_spec(manifest, release, 0)
        race = Race(name, model, workspace, spec, worker, folder / "baselines")
        with race.stack:
            everyone = _rivals(backend.name, race, options)
            everyone |= {n: [race.release(r)] for n, r in (releases | {_RELEASE: release}).items()}
            builds = {(n, i): one for n, own in everyone.items() for i, one in enumerate(own)}
            rounds = race.rounds(builds)

            def entry(name: str, own: list[Contender]) -> Entry:
                times = [statistics.geometric_mean(rounds[name, i]) for i in range(len(own))]
                best = times.index(min(times))
                ratio = speedup(rounds[name, best], rounds[_RELEASE, 0])
                if (accuracy := race.accuracy(own[best])) is not None:
                    return Entry(name, tuple(times), ratio, accuracy)
                found = race.agreement(own[best])
                return Entry(name, tuple(times), ratio, found.value, found.metric, found.passed)

            *rivals, ours = (entry(name, own) for name, own in everyone.items())
    searches = {n: own_rivals.differences(release, other) for n, other in releases.items()}
    return Result(
        backend.name,
        name,
        backend.device + ("" if backend.compute_capability else _integer_instructions()),
        backend.versions,
        manifest.changes,
        ours,
        race.accuracy(None),
        tuple(replace(rival, search=searches.get(rival.name)) for rival in rivals),
        wait,
        built_before,
    )


def _rivals(backend: str, race: Race, options: argparse.Namespace) -> Rivals:
    """Each imports libraries that the other backends can do without."""
    if backend == "ort_cpu":
        from . import cpu_rivals, openvino_rivals

        return cpu_rivals.rivals(race) | openvino_rivals.rivals(race)
    if backend == "tensorrt":
        from . import tensorrt_rivals

        return tensorrt_rivals.rivals(race, options.python, options.builds)
    from . import cuda_rivals

    return cuda_rivals.rivals(race)


def _integer_instructions() -> str:
    """They decide what INT8 gains, and a virtual CPU's name does not tell."""
    info = Path("/proc/cpuinfo")
    return ", VNNI" if info.exists() and "vnni" in info.read_text() else ""

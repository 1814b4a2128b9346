"""One built project beside its backend's baselines."""

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from planforge.project.composing import Project
from planforge.project.workspace import Workspace
from planforge.runtime.engine import engine_spec
from planforge.runtime.verify import verify
from planforge.search.comparison import speedup
from planforge.tuning.trials.results import read_trials
from planforge.workers.client import Worker

from .race import Contender, Race
from .results import Result, Rival


def measure(project: Path, workload: str, in_means: bool, python: str | None) -> Result:
    workspace = Workspace(project)
    release = workspace.release("main")
    manifest, trials = verify(release), read_trials(release / "trials.jsonl")
    backend = manifest.backend
    scratch = project / "baselines" / f"{backend.name}-{workload}"
    scratch.mkdir(parents=True, exist_ok=True)
    with Worker(backend.name, python) as worker:
        race = Race(workspace, engine_spec(manifest, release, 0), worker, scratch)
        with race.stack:
            rivals = _rivals(backend.name, race, python)
            everyone = {"release": race.in_worker(release, manifest.knobs), **rivals}
            rounds = race.rounds(everyone)
            accuracy = {name: race.accuracy(contender) for name, contender in everyone.items()}
    latency = {name: statistics.geometric_mean(times) for name, times in rounds.items()}
    return Result(
        backend.name,
        workload,
        in_means,
        backend.device,
        backend.versions,
        manifest.changes,
        len(trials),
        sum(trial.seconds for trial in trials),
        latency["release"],
        accuracy["release"],
        race.accuracy(None),
        _matrix_share(race, latency["release"]) if backend.compute_capability else None,
        tuple(
            Rival(name, latency[name], speedup(rounds[name], rounds["release"]), accuracy[name])
            for name in rivals
        ),
    )


def _rivals(backend: str, race: Race, python: str | None) -> dict[str, Contender]:
    """Each imports libraries that the other backends can do without."""
    if backend == "ort_cpu":
        from . import cpu_rivals

        return cpu_rivals.rivals(race)
    if backend == "tensorrt":
        from . import tensorrt_rivals

        return tensorrt_rivals.rivals(race, python)
    from . import cuda_rivals

    return cuda_rivals.rivals(race, _module(race, attn_implementation=cuda_rivals.attention(race)))


def _module(race: Race, **arguments: object) -> Any:
    from planforge.sources import torch_models

    settings = Project(race.workspace).settings("main").model
    return torch_models.load(replace(settings, args=settings.args | arguments), Path).module


def _matrix_share(race: Race, latency_ms: float) -> float:
    from . import matrix_rate

    operations = matrix_rate.operations(_module(race), race.workload().feeds)
    return operations / (latency_ms / 1000) / matrix_rate.measured_rate()

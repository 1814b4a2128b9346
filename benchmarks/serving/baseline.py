"""A release beside what a user would have built, each at its own best batch size and streams."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks.speed import tensorrt_rivals
from benchmarks.speed.race import Race

from planforge.backends.protocol import EngineSpec
from planforge.io import records
from planforge.runtime.manifest import Manifest
from planforge.search.comparison import interleave, speedup
from planforge.tuning.retiming import round_seconds
from planforge.tuning.serving.batch_sizes import Batcher
from planforge.tuning.serving.goal import Goal
from planforge.tuning.trials.settings import TimingSettings


def races(race: Race, manifest: Manifest, python: str | None) -> Iterator[dict[str, Any]]:
    """With the inputs where the release was tuned for them, and from the host."""
    name, rival = _rival(race, manifest.backend.name, python)
    held_out = race.workspace.sample_set("main", "acceptance")
    batcher = Batcher(held_out.samples, manifest.profiles, held_out.facts().layout)
    for inputs in dict.fromkeys((manifest.serving.inputs, "host")):
        limit = manifest.serving.p99_limit_ms
        goal = Goal(batcher, batcher.sizes(), inputs, limit, None, TimingSettings())
        found = _side_by_side(race, goal, {"release": race.spec, "baseline": rival})
        yield {f"race from {inputs}": found | {"name": name}}


def _rival(race: Race, backend: str, python: str | None) -> tuple[str, EngineSpec]:
    if backend != "tensorrt":
        return "FP32, default session", replace(race.spec, folder=str(race.model.parent), knobs={})
    plan = tensorrt_rivals.built(race, race.model, "fp16", python)
    knobs = {"cuda_graph": "on"} if tensorrt_rivals.captures(race, plan) else {}
    return "FP16" + ", CUDA graph" * bool(knobs), replace(race.spec, folder=str(plan), knobs=knobs)


def _side_by_side(race: Race, goal: Goal, specs: dict[str, EngineSpec]) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        meters, places = {}, {}
        for name, spec in specs.items():
            meters[name] = goal.meter(stack.enter_context(race.worker.load(goal.to_load(spec))))
            places[name] = goal.find(meters[name], 0)[0].where
        seconds = [2 * part for part in round_seconds(goal.timing)]
        rounds = interleave(
            list(specs), lambda name, _: meters[name].traffic(*places[name], *seconds)
        )

    def costs(name: str) -> list[float]:
        points = (meters[name].point(*places[name], [part]) for part in rounds[name])
        return [1 / point.samples_per_second for point in points]

    found = {name: meters[name].point(*places[name], rounds[name]) for name in specs}
    return records.plain(found | {"speedup": speedup(costs("baseline"), costs("release"))})

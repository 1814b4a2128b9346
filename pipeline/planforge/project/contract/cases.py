"""The cases. Each raises `Lacking` if the runtime has no such feature, and more if it is broken."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from planforge.backends.protocol import ONNX_FILE, RefitRequest, Refused
from planforge.errors import PlanforgeError
from planforge.graph.metadata import Export
from planforge.io import frames
from planforge.io.frames import Arrays
from planforge.project import trial_graphs
from planforge.project.contract import tiny_models
from planforge.project.contract.bench import TOLERANCES, Bench, Lacking
from planforge.project.contract.tiny_models import noise
from planforge.shapes.profile import Range
from planforge.shapes.settings import DimRange, ProfileSettings
from planforge.sources.export import export
from planforge.sources.settings import ModelSettings

_TWO_PROFILES = {
    "small": ProfileSettings(dims={"N": DimRange(1, 2, 4)}),
    "large": ProfileSettings(dims={"N": DimRange(5, 8, 8)}),
}
_REFITTABLE = {"refittable": "on"}


def _rows(*sizes: int) -> list[Arrays]:
    return [{"x": noise(size, 16, seed=seed)} for seed, size in enumerate(sizes or (4,))]


def _dense_with(bench: Bench, knobs: dict[str, str]) -> None:
    graph = bench.save(tiny_models.dense())
    bench.compare(bench.build(bench.request(graph, knobs)), graph, _rows())


def _precision(name: str, bench: Bench) -> None:
    dialect = bench.info.dialect
    if name not in (*dialect.precisions, *dialect.on_request):
        raise Lacking(f"this runtime has no {name} on this device")
    source, exported = bench.save(tiny_models.convolutional()), Export(bench.new_folder())
    export(ModelSettings(path=str(source / ONNX_FILE)), Path, exported)
    writer = trial_graphs.writer_for(exported, dialect, name, [{"x": noise(32, 3, 16, 16)}])
    variant = writer({"precision": name}, graph := bench.new_folder() / "graph")
    request = trial_graphs.request_for(graph, variant, bench.request(graph).engine)
    feeds = [{"x": noise(size, 3, 16, 16)} for size in (1, 8, 3)]
    bench.compare(bench.build(request), source, feeds, name)


def _dynamic_shapes(bench: Bench) -> None:
    graph = bench.save(tiny_models.dense())
    spec = bench.build(bench.request(graph, {}, _TWO_PROFILES))
    bench.compare(spec, graph, _rows(8, 1, 5, 4))


def _shape_tensors(bench: Bench) -> None:
    text = "g (float[1] x, int64[2] s) => (float[A,B] y) { y = Expand(x, s) }"
    graph = bench.save(tiny_models.from_text(text))
    profiles = {"main": ProfileSettings(values={"s": Range((1, 1), (2, 2), (4, 4))})}
    feeds = [{"x": noise(1), "s": np.array(shape, np.int64)} for shape in ([2, 3], [4, 1])]
    bench.compare(bench.build(bench.request(graph, {}, profiles)), graph, feeds)


def _data_dependent_shapes(bench: Bench) -> None:
    text = "g (float[N,4] x) => (int64[2,K] y) { on = Greater(x, zero)  y = NonZero(on) }"
    graph = bench.save(tiny_models.from_text(text, zero=np.zeros((), np.float32)))
    feeds = [{"x": x} for x in (noise(2, 4), -np.ones((2, 4), np.float32), noise(8, 4))]
    try:
        bench.worker.parse(request := bench.request(graph))
    except Refused:
        raise Lacking("its parser has no NonZero") from None
    bench.compare(bench.build(request), graph, feeds)


def _cuda_graphs(bench: Bench) -> None:
    """Shapes come back with other values, and there are more of them than graphs."""
    bench.require("cuda_graph")
    graph = bench.save(tiny_models.dense())
    spec = bench.build(bench.request(graph, {"cuda_graph": "on"}, _TWO_PROFILES))
    bench.compare(replace(spec, max_cuda_graphs=2), graph, _rows(1, 8, 1, 3, 8, 6, 3, 1))


def _timing_cache(second: dict[str, str], bench: Bench) -> None:
    bench.require("timing_iterations", *second)
    graph, cache = bench.save(tiny_models.dense()), bench.new_folder() / "timing.cache"
    for knobs in ({}, second):
        request = bench.request(graph, {"optimization_level": "3"} | knobs)
        spec = bench.build(replace(request, timing_cache=str(cache)))
        if not (cache.exists() and cache.stat().st_size):
            if bench.worker.is_busy(bench.device):
                raise Lacking("the GPU is busy, so a build keeps no timings. Try again later")
            raise PlanforgeError("the build left no timing cache.")
    bench.compare(spec, graph, _rows())


def _refit(bench: Bench) -> None:
    bench.require(*_REFITTABLE)
    earlier = bench.build(bench.request(bench.save(tiny_models.dense()), _REFITTABLE))
    model, file = tiny_models.dense(seed=1), bench.new_folder() / "weights.bin"
    weights = {one.name: onnx.numpy_helper.to_array(one) for one in model.graph.initializer}
    with file.open("wb") as stream:
        frames.write(stream, None, [weights])
    graph, refit = bench.save(model), RefitRequest(earlier.folder, str(file), tuple(weights))
    spec = bench.build(replace(bench.request(graph, _REFITTABLE), refit=refit))
    bench.compare(spec, graph, _rows())


def _stripped_plan(bench: Bench) -> None:
    bench.require("strip_weights")
    _dense_with(bench, {"strip_weights": "on"})


def _builder_limits(bench: Bench) -> None:
    bench.require("builder_threads")
    wanted = {"builder_threads": "2", "timing_iterations": "2", "max_tactics": "4"}
    wanted |= {"workspace_mb": "256", "tiling": "fast", "tiling_l2_mb": "1"}
    usable = {knob.name for knob in bench.info.knobs if not knob.unavailable}
    _dense_with(bench, {name: value for name, value in wanted.items() if name in usable})


def _build_route(bench: Bench) -> None:
    compilers = (knob for knob in bench.info.knobs if knob.layer == "compiler")
    switches = [knob for knob in compilers if knob.default == "on" and "off" in knob.values]
    if not switches:
        raise Lacking("compiler knobs came with TensorRT 11.1")
    _dense_with(bench, {switches[0].name: "off"})


CASES: dict[str, Callable[[Bench], None]] = {
    **{name: functools.partial(_precision, name) for name in TOLERANCES},
    "dynamic shapes": _dynamic_shapes,
    "shape tensors": _shape_tensors,
    "data-dependent shapes": _data_dependent_shapes,
    "CUDA graphs": _cuda_graphs,
    "timing cache": functools.partial(_timing_cache, {}),
    "required timing cache": functools.partial(_timing_cache, {"require_timing_cache": "on"}),
    "refit": _refit,
    "stripped plans": _stripped_plan,
    "builder limits": _builder_limits,
    "build routes": _build_route,
}

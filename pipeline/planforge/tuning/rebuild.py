"""An earlier winner again, without a search: refitted with new weights, or built anew."""

import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from planforge.backends.protocol import BuildRequest, RefitRequest, Refused
from planforge.errors import ConfigError, PlanforgeError
from planforge.graph import files, gemms, outline, queries
from planforge.graph.outline import Outline
from planforge.io import frames, records
from planforge.precision.search_axes import all_graph_knobs, wanted_precisions
from planforge.routes.route import Route
from planforge.routes.space import Axis, Space
from planforge.runtime import recorded_sample
from planforge.runtime.verify import check_compatible
from planforge.shapes import narrowing, packing
from planforge.tuning import release_files, shortlist, tune
from planforge.tuning.context import Context
from planforge.tuning.loop import Loop
from planforge.tuning.target import NEEDS_LOADER
from planforge.tuning.trials.engines import EngineStore
from planforge.tuning.trials.results import Shortlist
from planforge.tuning.winner import Winner, read_winner
from planforge.variants.variant import Variant

_PLAIN_TYPES = ("float32", "float16", "int64", "int32", "int8", "bool")


def rebuild(context: Context) -> Shortlist:
    """`refit` falls back on a replay, and then on a search from the earlier route."""
    job, asked = context.job, context.job.settings.search
    earlier = read_winner(job.locate(str(job.settings.from_)))
    space, failed = _only_route(context, earlier), dict[str, str]()

    def noted(way: str, **more: object) -> Context:
        record = {"asked": asked, "passed": way, "from": earlier.engine, "failed": failed, **more}
        return replace(context, provenance=context.provenance | {"rebuild": record})

    compiles = job.target.host.info.dialect.compiles
    for way in ("refit", "replay") if asked == "refit" else ("replay",):
        with tempfile.TemporaryDirectory(dir=context.work) as scratch:
            try:
                engines = _engines(context, earlier, space, Path(scratch), way)
            except Refused as error:
                failed[way] = str(error)
            else:
                with context.loop(engines) as loop:
                    loop.attempt(space.baseline, in_full=True)
                    trial = loop.trials[space.baseline]
                    if trial.status == "passed":
                        reached = _reached(loop, earlier) if way == "replay" else "within the gates"
                        job.progress.note(f"the {way} passed: {reached}")
                        passed = noted(way, reached=reached)
                        return shortlist.write_shortlist(loop, [space.baseline], passed)
                failed[way] = trial.message
                if way == "refit" and not compiles:
                    break  # a replay would be the very same graph
        job.progress.note(f"the {way} failed: {failed[way]}")
    if asked == "replay":
        raise PlanforgeError(
            f"the replay failed, so nothing is released: {failed['replay']}\n"
            "Fix: search again, with tune.search=auto."
        )
    job.progress.note("searching from the earlier route")
    return tune.search(noted("search"), "auto", [Route(earlier.route)])


def _only_route(context: Context, earlier: Winner) -> Space:
    target, path = context.job.target, context.job.settings.from_
    info, precision = target.host.info, earlier.route.get("precision", "fp32")
    if earlier.backend != info.platform.name:
        problem = f"it is for {earlier.backend}, and this target for {info.platform.name}."
        raise ConfigError("tune.from", path, problem, "name a winner of this backend.")
    if precision not in wanted_precisions(target.precision, info.dialect):
        problem = f"it is in {precision}, which precision={target.precision.name} excludes here."
        raise ConfigError("tune.from", path, problem, "change `precision`, or search again.")
    known, axes = {knob.name: knob for knob in (*all_graph_knobs(info.dialect), *info.knobs)}, []
    if (earlier.route | target.options).get(packing.KNOB) == "on" and not context.template.packing:
        why = NEEDS_LOADER if target.interface == "plain" else known[packing.KNOB].unavailable
        raise ConfigError("tune.from", path, f"it is packed, but {why}.", "search again.")
    if earlier.route.get(narrowing.KNOB) == "on" and target.interface == "plain":
        raise ConfigError(
            "tune.from", path, f"it is narrowed, but {NEEDS_LOADER}.", "search again."
        )
    route = earlier.route | (
        {"tf32": "off"} if "tf32" in known and target.precision.name == "fp32" else {}
    )
    for name, written in route.items():
        if name not in known or known[name].unavailable:
            context.job.progress.note(
                f"{name}={written} is left out: this runtime has no such knob"
            )
        elif name not in target.options:
            value = known[name].read(f"tune.from: route.{name}", written)
            axes.append(Axis(known[name], (value,), value, value))
    return Space(axes)


@dataclass(frozen=True)
class _Refitting(EngineStore):
    refit: RefitRequest | None = None

    def _request(self, route: Route, graph: Path, variant: Variant) -> BuildRequest:
        return replace(super()._request(route, graph, variant), refit=self.refit)


def _engines(
    context: Context, earlier: Winner, space: Space, folder: Path, way: str
) -> EngineStore:
    writer = replace(context.writer, kept_high=earlier.kept_high)
    if way == "refit" and earlier.manifest:  # no parser is asked, and the graph must be the same
        writer = replace(writer, workarounds=earlier.manifest.workarounds)
    if writer.plain_gemms and _keeps_its_gemms(earlier):
        writer = replace(writer, plain_gemms=False)
    options = context.job.target.graph_options
    engines = _Refitting(folder, space, context.template, writer, folder / "timing", options)
    request = engines.request(space.baseline)
    if (
        earlier.release
        and (earlier.release / release_files.TIMING_CACHE).exists()
        and _same_platform(context, earlier)
    ):
        (folder / "timing").mkdir()
        shutil.copyfile(earlier.release / release_files.TIMING_CACHE, str(request.timing_cache))
    return (
        engines
        if way == "replay"
        else replace(engines, refit=_refit(context, earlier, request, folder))
    )


def _keeps_its_gemms(earlier: Winner) -> bool:
    """A refittable release that passed with them as exported can take only that graph again."""
    manifest, release = earlier.manifest, earlier.release
    if manifest is None or release is None or manifest.knobs.get("refittable") != "on":
        return False
    saved = release / release_files.OUTLINE
    return saved.exists() and not gemms.were_untransposed(records.read(Outline, saved).weights)


def _same_platform(context: Context, earlier: Winner) -> bool:
    """TensorRT rejects a timing cache from another GPU or version."""
    here, built = (
        context.job.target.host.info.platform,
        earlier.manifest.backend if earlier.manifest else None,
    )
    return built is not None and (built.device, built.versions["runtime"]) == (
        here.device,
        here.versions["runtime"],
    )


def _refit(
    context: Context, earlier: Winner, request: BuildRequest, folder: Path
) -> RefitRequest | None:
    """None where the engine is the graph itself. Raises `Refused` if it cannot be done."""
    info, manifest, release = context.job.target.host.info, earlier.manifest, earlier.release
    if manifest is None or release is None:
        raise Refused("a saved winner holds no engine. Name the release itself in tune.from.")
    if context.job.export.facts().random_nodes:
        raise Refused("a model with random ops needs a second engine for the gates.")
    model = files.load(Path(request.graph))
    new, saved = Outline.of(model), release / release_files.OUTLINE
    old = records.read(Outline, saved) if info.dialect.compiles else Outline.of(files.load(release))
    if difference := new.difference(old):
        raise Refused(f"the graph has changed: {difference}.")
    if not info.dialect.compiles:
        return None
    if manifest.knobs.get("refittable") != "on":
        raise Refused("the earlier engine was built without backend.options.refittable=on.")
    if (manifest.profiles, manifest.backend.options) != (
        context.template.profiles,
        context.template.knobs,
    ):
        raise Refused("the profiles or backend.options have changed.")
    try:
        check_compatible(manifest, info.platform)
    except PlanforgeError as error:
        raise Refused(str(error)) from None
    arrays = {name: tensor.numpy() for name, tensor in outline.weights(model).items()}
    with (folder / "weights.bin").open("wb") as stream:
        frames.write(
            stream, None, [{n: a for n, a in arrays.items() if a.dtype.name in _PLAIN_TYPES}]
        )
    changed = tuple(name for name, digest in new.weights.items() if digest != old.weights[name])
    convs = (node for node in model.graph if queries.op(node) in ("Conv", "ConvTranspose"))
    biases = {queries.name_of(n): str(b.name) for n in convs if (b := queries.input_at(n, 2))}
    stored = {layer: bias for layer, bias in biases.items() if bias in arrays}
    return RefitRequest(str(release), str(folder / "weights.bin"), changed, stored)


def _reached(loop: Loop, earlier: Winner) -> str:
    route, runner = loop.space.baseline, loop.runner
    if loop.trials[route].engine == earlier.engine:
        return "the same bytes"
    if earlier.release is not None:
        feed, expected = recorded_sample.read(earlier.release)
        try:
            with runner.worker.load(runner.engines.spec(route)) as engine:
                outputs = engine.run(feed)
        except Refused:  # the profiles may no longer hold that input
            outputs = {}
        same = [n in outputs and np.array_equal(outputs[n], a, True) for n, a in expected.items()]
        if same and all(same):
            return "the same outputs"
    return "within the gates"

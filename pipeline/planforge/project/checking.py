"""Asking TensorRT about a model before there is a project, or before a search."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from planforge.backends.protocol import BackendInfo, EngineSpec, Unavailable
from planforge.backends.registry import BACKENDS
from planforge.backends.settings import BackendSettings
from planforge.data.formats import synthetic
from planforge.errors import ConfigError, PlanforgeError, choices
from planforge.graph.metadata import Export
from planforge.io.frames import Arrays
from planforge.project import trial_graphs
from planforge.project.backend_probe import describe
from planforge.project.composing import Project
from planforge.project.onboarding import proposal
from planforge.project.user_files import UserFiles
from planforge.project.workspace import Workspace
from planforge.routes.settings import resolve_options
from planforge.shapes.profile import Profile
from planforge.shapes.settings import DimRange, ProfileSettings, resolve_profiles
from planforge.shapes.signature import Signature
from planforge.sources.export import export
from planforge.sources.settings import ModelSettings
from planforge.workers.client import Worker

_BUILD_SECONDS = 3600


def check_model(
    model: Path | None, target: str, python: str | None, build: bool, precision: str
) -> str:
    """Says which TensorRT took the graph that a build would give it, or raises with the nodes."""
    workspace, backend, written = Workspace(), BackendSettings(), None
    locate = UserFiles(workspace).locator({})
    if model is None:
        settings = Project(workspace).settings(target)
        source, backend, written = settings.model, settings.backend, settings.profile
    elif model.is_file():
        source = ModelSettings(path=str(model))
    else:
        raise PlanforgeError(f"{model} is not a file. Check the path.")
    plugins = tuple(str(locate(path).resolve()) for path in backend.plugins)
    worker, info = _compiler(python or backend.python, device := backend.devices[0])
    with worker, tempfile.TemporaryDirectory() as scratch:
        runtime = f"{info.platform.name} {info.platform.versions['runtime']}"
        known = [name for name in info.dialect.precisions if name != "tf32"]
        if precision not in known:
            problem = f"{runtime} has no such graphs here."
            raise ConfigError("--precision", precision, problem, choices(precision, known))
        exported, graph = Export(Path(scratch, "export")), Path(scratch, "graph")
        signature = export(source, locate, exported).signature
        spec = EngineSpec(scratch, signature, (), _options(backend, info), device, plugins)
        if build or precision != "fp32":
            guessed = {"main": _guess(signature)}
            profiles = resolve_profiles(guessed if written is None else written, signature)
            spec = replace(spec, profiles=profiles)
        writer = trial_graphs.writer_for(exported, info.dialect, precision, _random_feeds(spec))
        knobs, attempt = (
            spec.knobs | {"precision": precision},
            worker.build if build else worker.parse,
        )
        variant = trial_graphs.accepted_variant(writer, knobs, spec, graph, attempt)
        count, shapes = len(variant.node_names), "; ".join(map(_describe, spec.profiles))
        verdict = (
            f"{runtime} builds all {count} nodes in {precision}, for {shapes}."
            if build
            else f"The parser of {runtime} accepts all {count} nodes."
        )
        changes = (f"Workaround for {op}, {how}" for op, how in variant.workarounds.items())
        return "\n".join([verdict, *changes])


def _compiler(python: str | None, device: int) -> tuple[Worker, BackendInfo]:
    reasons = []
    for backend in (name for name, one in BACKENDS.items() if one.dialect.compiles):
        worker = Worker(backend, python, _BUILD_SECONDS)
        try:
            return worker, describe(worker, device)
        except Unavailable as error:
            worker.stop()
            reasons.append(str(error))
    raise PlanforgeError("no TensorRT parser can be used here.\n" + "\n".join(reasons))


def _options(backend: BackendSettings, info: BackendInfo) -> dict[str, str]:
    own = backend.options if backend.name == info.platform.name else {}
    # Without a GPU, the plan is for one that has every precision.
    target = {} if info.platform.compute_capability else {"compute_capability": "89"}
    return target | resolve_options(own, info.knobs)


def _guess(signature: Signature) -> ProfileSettings:
    """The sizes that `init` gives random inputs. Only the batch varies: others may be tied."""
    sizes = proposal.random_sizes(signature)
    named = {d for spec in signature.inputs for d in spec.dims if isinstance(d, str)}
    for spec in signature.inputs:
        if spec.is_shape_tensor:
            raise PlanforgeError(
                f"input {spec.name!r} decides a shape, so its values cannot be guessed. "
                "Make a project with `planforge init`, and run `planforge check` in it."
            )
    return ProfileSettings({dim: sizes.get(dim, DimRange(1, 2, 4)) for dim in named})


def _random_feeds(spec: EngineSpec) -> Iterator[Arrays]:
    """Scales from these would be of no use, but the graph has the same nodes."""
    profile = spec.profiles[0]
    shapes, values = (
        {n: r.opt for n, r in part.items()} for part in (profile.shapes, profile.values)
    )
    yield synthetic.feed_at(spec.signature.inputs, shapes, values, seed=0)


def _describe(profile: Profile) -> str:
    ranges = profile.shapes | profile.values
    return ", ".join(f"{name} {sizes}" for name, sizes in ranges.items())

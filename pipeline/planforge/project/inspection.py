"""The knobs and the space that a build here would use."""

from dataclasses import replace

from planforge.backends.registry import BACKENDS
from planforge.backends.settings import BackendSettings
from planforge.errors import ConfigError, PlanforgeError, choices
from planforge.precision.search_axes import all_graph_knobs
from planforge.precision.sensitivity.ladder import read_ladders
from planforge.project import fingerprints
from planforge.project.backend_probe import Prober
from planforge.project.composing import Project
from planforge.project.workspace import Workspace
from planforge.routes.knob import Knob
from planforge.routes.space import Space
from planforge.shapes.profile import fixed_dims
from planforge.shapes.settings import resolve_profiles


def live_knobs(target: str, backend: str | None, python: str | None) -> list[Knob]:
    """Outside a project, and without a `backend`, those of the first backend that works."""
    workspace, settings = Workspace(), BackendSettings(python=python)
    in_project = (workspace.root / "conf" / "config.yaml").exists()
    if backend is not None and backend not in BACKENDS:
        raise ConfigError(
            "--backend", backend, "there is no such backend.", choices(backend, BACKENDS)
        )
    if backend:
        settings = replace(settings, name=backend)
    elif in_project:
        settings = Project(workspace).settings(target).backend
        settings = replace(settings, python=python or settings.python)
    found = Prober(workspace.cache if in_project else None, fingerprints.code()).choose(settings)
    if found.info is None:
        raise PlanforgeError(found.problem)
    return [*all_graph_knobs(found.info.dialect), *found.info.knobs]


def project_space(target: str) -> Space:
    """Knobs that cannot matter for the model are known only once it has been calibrated."""
    workspace = Workspace()
    project = Project(workspace)
    resolved = project.target(project.settings(target))
    export, folder = workspace.export(project.params.targets[target][0]), workspace.target(target)
    if not (export.facts_file.exists() and folder.calibration.exists()):
        return resolved.resolve_space(None)
    facts = export.facts()
    fixed = fixed_dims(resolve_profiles(resolved.profiles, facts.signature), facts.signature)
    ladders = read_ladders(folder.calibration)
    current = resolved.precision.name in ("auto", "fp32", "tf32", *ladders)
    return resolved.resolve_space(facts.traits_with(fixed), ladders if current else None)

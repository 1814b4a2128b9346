"""Asking TensorRT's parser about a model before anything is built."""

import tempfile
from pathlib import Path

from planforge.backends.protocol import BuildRequest, EngineSpec, Unavailable
from planforge.backends.registry import BACKENDS
from planforge.errors import PlanforgeError
from planforge.graph.metadata import Export
from planforge.precision.apply import Rewriter
from planforge.precision.calibration.statistics import Statistics
from planforge.project.composing import Project
from planforge.project.user_files import UserFiles
from planforge.project.workspace import Workspace
from planforge.sources.export import export
from planforge.sources.settings import ModelSettings
from planforge.variants.writer import VariantWriter
from planforge.workers.client import Worker


def check_model(model: Path | None, target: str, python: str | None) -> str:
    """Says which parser accepted the graph that a build would give it, or raises with the nodes."""
    workspace, plugins = Workspace(), []
    locate = UserFiles(workspace).locator({})
    if model is None:
        settings = Project(workspace).settings(target)
        source, python = settings.model, python or settings.backend.python
        plugins = [str(locate(path).resolve()) for path in settings.backend.plugins]
    elif model.is_file():
        source = ModelSettings(path=str(model))
    else:
        raise PlanforgeError(f"{model} is not a file. Check the path.")
    reasons = []
    for backend in (name for name, one in BACKENDS.items() if one.dialect.compiles):
        with Worker(backend, python) as worker, tempfile.TemporaryDirectory() as scratch:
            try:
                info = worker.describe()
            except Unavailable as error:
                reasons.append(str(error))
                continue
            exported, graph = Export(Path(scratch) / "export"), Path(scratch) / "graph"
            signature = export(source, locate, exported).signature
            variant = VariantWriter(exported, Rewriter(Statistics(0), info.dialect, {}), {})(
                {}, graph
            )
            spec = EngineSpec("", signature, (), plugins=tuple(plugins))
            worker.parse(BuildRequest(str(graph), spec, variant.node_names))
            version = info.platform.versions["runtime"]
            return f"The parser of {backend} {version} accepts all {len(variant.node_names)} nodes."
    raise PlanforgeError("no TensorRT parser can be used here.\n" + "\n".join(reasons))

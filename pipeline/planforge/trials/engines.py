"""Graph variants and built engines, kept only while a search may still need them."""

import shutil
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from planforge import digests, folders, records
from planforge.backends.protocol import BuildRequest, EngineSpec
from planforge.backends.worker import Worker
from planforge.graph.facts import Variant
from planforge.routes.route import Route
from planforge.routes.space import Space

WriteVariant = Callable[[Mapping[str, str], Path], Variant]


@dataclass(frozen=True)
class Built:
    sha256: str
    size: int
    variant: Variant
    seconds: float


@dataclass(frozen=True)
class EngineStore:
    folder: Path
    space: Space
    template: EngineSpec  # its knobs hold for every route
    write_variant: WriteVariant
    timing_caches: Path

    def _graph_folder(self, route: Route) -> Path:
        return self.folder / "graphs" / digests.of_value(self.space.part(route, "graph"))

    def _engine_folder(self, route: Route) -> Path:
        """Routes that differ only in runtime knobs share it."""
        built = self.space.part(route, "graph", "builder", "compiler")
        return self.folder / "engines" / digests.of_value(built)

    def spec(self, route: Route) -> EngineSpec:
        files = str(self._engine_folder(route) / "files")
        return replace(self.template, folder=files, knobs=self.template.knobs | dict(route))

    def find(self, route: Route) -> Built | None:
        record = self._engine_folder(route) / "built.json"
        return records.read(Built, record) if record.exists() else None

    def variant(self, route: Route) -> Variant:
        folder = self._graph_folder(route)
        if not folder.exists():
            with folders.atomic(folder) as partial:
                variant = self.write_variant(self.space.part(route, "graph"), partial / "files")
                records.write(partial / "variant.json", variant)
        return records.read(Variant, folder / "variant.json")

    def request(self, route: Route) -> BuildRequest:
        variant = self.variant(route)
        # Whether a timing cache's keys cover the compiler's knobs is not documented.
        cache_name = digests.of_value([self.space.part(route, "compiler"), self.template.knobs])
        return BuildRequest(
            str(self._graph_folder(route) / "files"),
            self.spec(route),
            variant.node_names,
            variant.reduced_precisions,
            variant.keep_fp32,
            str(self.timing_caches / f"{cache_name}.cache"),
        )

    def build(self, route: Route, worker: Worker) -> Built:
        start, request = time.monotonic(), self.request(route)
        with folders.atomic(self._engine_folder(route)) as partial:
            files = partial / "files"
            files.mkdir()
            worker.build(replace(request, engine=replace(request.engine, folder=str(files))))
            size = sum(file.stat().st_size for file in files.iterdir())
            built = Built(
                digests.of_folder(files), size, self.variant(route), time.monotonic() - start
            )
            records.write(partial / "built.json", built)
        return built

    def keep_only(self, engines: Collection[Route], graphs: Collection[Route]) -> None:
        wanted = {*map(self._engine_folder, engines), *map(self._graph_folder, graphs)}
        for folder in (*self.folder.glob("engines/*"), *self.folder.glob("graphs/*")):
            if folder not in wanted:
                shutil.rmtree(folder)

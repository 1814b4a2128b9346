"""Graph variants and built engines, kept only while a search may still need them."""

import functools
import shutil
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from planforge.backends.protocol import BuildRequest, EngineSpec
from planforge.io import digests, folders, hash_cache, records
from planforge.precision.recipe import Workarounds
from planforge.routes.knob import Layer
from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.variants import workarounds
from planforge.variants.variant import Variant
from planforge.variants.writer import VariantWriter
from planforge.workers.client import Worker

WriteVariant = Callable[[Mapping[str, str], Path], Variant]
_WRITING = threading.Lock()  # one graph at a time: each takes the model's size in memory, or more
_BUILDING: dict[Path, threading.Lock] = {}  # two routes may turn out to have one engine


@dataclass(frozen=True)
class Built:
    sha256: str
    size: int
    variant: Variant
    seconds: float
    crowded: bool = False


@dataclass(frozen=True)
class EngineStore:
    folder: Path
    space: Space
    template: EngineSpec  # its knobs hold for every route
    write_variant: WriteVariant
    timing_caches: Path
    graph_options: dict[str, str]  # the rewrites among the template's knobs
    # What decides a variant's bytes. A knob may not: a rung names other nodes on another ladder.
    graph_content: Callable[[Mapping[str, str]], object] = dict
    take: int = 0  # a later one builds the same routes afresh, beside the first

    def key(self, route: Route, *layers: Layer) -> str:
        """Names the route's graph together with its knobs of these layers."""
        graph = self.graph_content(self._graph_knobs(route))
        return digests.of_value([graph, self.space.part(route, *layers)])

    def _graph_knobs(self, route: Route) -> dict[str, str]:
        return self.graph_options | self.space.part(route, "graph")

    def _graph_folder(self, route: Route) -> Path:
        return self.folder / "graphs" / self.key(route)

    def _name_file(self, route: Route) -> Path:
        return self.folder / "names" / self.key(route)

    def _engine_folder(self, route: Route) -> Path:
        """Routes share it if their graphs have the same bytes, and only runtime knobs differ."""
        name = self._name_file(route)
        content = name.read_text() if name.exists() else name.name  # until the graph is written
        knobs = self.space.part(route, "builder", "compiler")
        return self.folder / "engines" / digests.of_value([content, knobs, self.take])

    def same_engine(self, one: Route, other: Route) -> bool:
        return self._engine_folder(one) == self._engine_folder(other)

    def has_graph(self, route: Route) -> bool:
        return self._graph_folder(route).exists()

    def spec(self, route: Route) -> EngineSpec:
        files = str(self._engine_folder(route) / "files")
        return replace(self.template, folder=files, knobs=self.template.knobs | dict(route))

    def find(self, route: Route) -> Built | None:
        record = self._engine_folder(route) / "built.json"
        return records.read(Built, record) if record.exists() else None

    def variant(self, route: Route) -> Variant:
        return self._graph(route, self._workarounds(route))[1]

    def _workarounds(self, route: Route) -> Workarounds:
        """Those that its engine was built with."""
        self._graph(route, {})  # its bytes name the engine
        return built.variant.workarounds if (built := self.find(route)) else {}

    def _graph(self, route: Route, changes: Workarounds) -> tuple[Path, Variant]:
        folder = self._graph_folder(route)
        folder = folder / digests.of_value(changes) if changes else folder
        if not folder.exists():
            with _WRITING:
                if not folder.exists():
                    self._write_graph(route, folder, changes)
        return folder / "files", records.read(Variant, folder / "variant.json")

    def _write_graph(self, route: Route, folder: Path, changes: Workarounds) -> None:
        write = self.write_variant
        if changes:
            assert isinstance(write, VariantWriter)
            write = replace(write, workarounds=changes)
        with folders.atomic(folder) as partial:
            variant = write(self._graph_knobs(route), partial / "files")
            records.write(partial / "variant.json", variant)
            if not changes:
                content = digests.of_value([hash_cache.of_each_file(partial / "files"), variant])
                records.write_atomically(self._name_file(route), content.encode())

    def _timing_cache(self, route: Route) -> Path:
        # Whether a timing cache's keys cover the compiler's knobs is not documented.
        name = digests.of_value([self.space.part(route, "compiler"), self.template.knobs])
        return self.timing_caches / f"{name}{f'.{self.take}' if self.take else ''}.cache"

    def request(self, route: Route) -> BuildRequest:
        return self._request(route, *self._graph(route, self._workarounds(route)))

    def _request(self, route: Route, graph: Path, variant: Variant) -> BuildRequest:
        return BuildRequest(
            str(graph),
            self.spec(route).as_built(),
            variant.node_names,
            variant.reduced_precisions,
            variant.keep_fp32,
            str(self._timing_cache(route)),
        )

    def build(self, route: Route, worker: Worker) -> Built:
        start, write = time.monotonic(), functools.partial(self._graph, route)
        attempt = functools.partial(self._build, route, worker, start)
        write({})
        with _BUILDING.setdefault(self._engine_folder(route), threading.Lock()):
            return self.find(route) or workarounds.until_accepted(write, attempt)

    def _build(
        self, route: Route, worker: Worker, start: float, graph: Path, variant: Variant
    ) -> Built:
        request = self._request(route, graph, variant)
        with folders.atomic(self._engine_folder(route)) as partial:
            files = partial / "files"
            files.mkdir()
            worker.build(replace(request, engine=replace(request.engine, folder=str(files))))
            size = sum(file.stat().st_size for file in files.iterdir())
            built = Built(
                digests.of_value(hash_cache.of_each_file(files)),
                size,
                variant,
                time.monotonic() - start,
            )
            records.write(partial / "built.json", built)
        return built

    def mark_crowded(self, route: Route) -> None:
        if built := self.find(route):
            records.write(self._engine_folder(route) / "built.json", replace(built, crowded=True))

    def discard(self, route: Route) -> None:
        folders.remove(self._engine_folder(route))
        if self.take:
            self._timing_cache(route).unlink(missing_ok=True)

    def for_draft(self, route: Route, position: int) -> "EngineStore":
        """A take that reads a copy of the kernel timings, so that its own are never kept."""
        store = replace(self, take=-1 - position)
        store.discard(route)
        if self._timing_cache(route).exists():
            shutil.copyfile(self._timing_cache(route), store._timing_cache(route))
        return store

    def adopt(self, route: Route, other: "EngineStore") -> None:
        """Takes over another take's engine, with the kernel timings that made it."""
        self.discard(route)
        other._engine_folder(route).rename(self._engine_folder(route))
        if other._timing_cache(route).exists():
            other._timing_cache(route).replace(self._timing_cache(route))

    def hashes(self) -> dict[Path, str]:
        found = self.folder.glob("engines/[!.]*/built.json")
        return {record.parent: records.read(Built, record).sha256 for record in found}

    def keep_only(
        self, engines: Collection[Route], graphs: Collection[Route], hashes: Collection[str] = ()
    ) -> None:
        wanted = {*map(self._engine_folder, engines), *map(self._graph_folder, graphs)}
        if hashes:
            wanted |= {folder for folder, sha in self.hashes().items() if sha in hashes}
        for folder in (*self.folder.glob("engines/[!.]*"), *self.folder.glob("graphs/[!.]*")):
            if folder not in wanted:
                folders.remove(folder)

"""Drafts: engines that are built at the same time on one GPU, and then timed one by one."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

from planforge import progress
from planforge.backends.protocol import Refused
from planforge.routes.route import Route
from planforge.tuning.trials.engines import Built, EngineStore
from planforge.tuning.trials.measurement import Measurement
from planforge.tuning.trials.runner import Runner
from planforge.workers.client import ENGINE_FAULTS, Interrupted, Worker


@dataclass(frozen=True)
class DraftBuilds:
    runner: Runner
    width: int
    new_worker: Callable[[], Worker]
    begun: set[Route] = field(default_factory=set)

    def measure(
        self, routes: Sequence[Route], too_slow_ms: float, seconds: float, expected_seconds: float
    ) -> Iterator[tuple[Route, Measurement]]:
        """Of the first `width` that need a build. Those that fail or outlast `seconds` are skipped.

        The company may be why one failed, so only a build alone can tell.
        """
        runner = self.runner
        with contextlib.ExitStack() as cleanup:
            with runner.worker.alone_on(runner.engines.template.device):
                start = time.monotonic()
                with progress.step("building drafts", seconds=expected_seconds):
                    stores = self._build(routes, start + seconds, cleanup)
                share = (time.monotonic() - start) / max(len(stores), 1)
            for route, store in progress.track(stores.items(), "timing drafts", len(stores)):
                found = replace(runner, engines=store).measure(route, too_slow_ms)
                if not found.failure:
                    own = found.seconds + share
                    yield route, replace(found, seconds=own, build_seconds=share, draft=True)

    def _build(
        self, routes: Sequence[Route], end: float, cleanup: contextlib.ExitStack
    ) -> dict[Route, EngineStore]:
        engines, stores = self.runner.engines, dict[Route, EngineStore]()
        builds: dict[Route, Future[Built]] = {}
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(self.new_worker()) for _ in routes[: self.width]]
            threads = stack.enter_context(ThreadPoolExecutor(self.width))
            for worker in workers:
                worker.join_turn(engines.template.device)
                stack.callback(worker.interrupt)
            for route in routes:
                if len(builds) == len(workers) or time.monotonic() > end:
                    break
                self.begun.add(route)
                if self._is_new(route, list(builds)):
                    stores[route] = engines.for_draft(route, len(builds))
                    cleanup.callback(stores[route].discard, route)
                    builds[route] = threads.submit(stores[route].build, route, workers[len(builds)])
            wait(builds.values(), max(end - time.monotonic(), 0))
        for route, build in builds.items():
            try:
                build.result()
            except (*ENGINE_FAULTS, Interrupted):
                del stores[route]
        return stores

    def _is_new(self, route: Route, others: Sequence[Route]) -> bool:
        """Only its graph's bytes show whether a rewrite has changed anything."""
        engines = self.runner.engines
        try:
            engines.variant(route)
        except Refused:
            return False
        return not (engines.find(route) or any(engines.same_engine(route, r) for r in others))

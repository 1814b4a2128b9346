"""Running trials on one worker or on several."""

import contextlib
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Protocol

from planforge.errors import PlanforgeError
from planforge.routes.route import Route
from planforge.tuning.trials.measurement import Measurement
from planforge.tuning.trials.runner import Runner
from planforge.variants.variant import Variant
from planforge.workers.client import Interrupted, NodeLost

Ahead = Callable[[], Iterable[Route]]  # unmeasured routes that are likely to be asked for next
_LOOK_AHEAD = 4


class Executor(Protocol):
    width: int

    @property
    def runner(self) -> Runner:
        """One that is free, for what must happen on a single device."""

    def measure(
        self, route: Route, too_slow_ms: float, ahead: Ahead, seconds: float = math.inf
    ) -> Iterator[tuple[Route, Measurement]]:
        """Yields each trial that finishes, until that of `route` has or `seconds` are over."""

    def under_way(self) -> list[Route]:
        """The routes whose graphs and engines must not be deleted now."""

    def settle(self) -> None:
        """Gives up the work that was begun ahead."""

    def lose(self, error: NodeLost) -> None:
        """Goes on without `runner`, or raises if there is no other."""


class Single:
    """Trials run in the caller's thread. With `prepares`, another writes the next graph."""

    width = 1

    def __init__(self, runner: Runner, prepares: bool) -> None:
        self.runner = runner
        self._writer = ThreadPoolExecutor(1) if prepares else None
        self._writing: Future[Variant] | None = None
        self._prepared: deque[Route] = deque(maxlen=_LOOK_AHEAD)

    def measure(
        self, route: Route, too_slow_ms: float, ahead: Ahead, seconds: float = math.inf
    ) -> Iterator[tuple[Route, Measurement]]:
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self.runner.worker.interrupt)
        timer.daemon = True
        timer.start()
        try:
            yield route, self.runner.measure(route, too_slow_ms, lambda: self._prepare(ahead))
        except Interrupted:
            pass
        finally:
            timer.cancel()
            timer.join()
            if self.runner.worker.is_interrupted:
                self.runner.worker.resume()

    def _prepare(self, ahead: Ahead) -> None:
        if self._writer and (self._writing is None or self._writing.done()):
            engines = self.runner.engines
            for route in itertools.islice(ahead(), _LOOK_AHEAD):
                if not engines.has_graph(route):
                    # If that fails, it fails again in the route's own trial.
                    self._writing = self._writer.submit(engines.variant, route)
                    self._prepared.append(route)
                    return

    def under_way(self) -> list[Route]:
        return list(self._prepared)

    def settle(self) -> None:
        if self._writing:
            wait([self._writing])
        self._prepared.clear()

    def lose(self, error: NodeLost) -> None:
        raise error

    def close(self) -> None:
        if self._writer:
            self._writer.shutdown()


class Pool:
    """A trial at a time on each runner. A runner takes part once its worker is admitted."""

    def __init__(self, runners: Sequence[Runner], note: Callable[[str], None]) -> None:
        self.width = len(runners)
        self._note = note
        # A worker ends with the thread that started it, so these last as long as the pool.
        self._threads = ThreadPoolExecutor(len(runners))
        self._free: list[Runner] = []
        self._joining = {self._threads.submit(one.worker.admit): one for one in runners}
        self._running: dict[Future[Measurement], tuple[Runner, Route]] = {}
        self._losses: list[str] = []

    @property
    def runner(self) -> Runner:
        while not self._free:
            for _ in self._collect():
                pass
        return self._free[0]

    def measure(
        self, route: Route, too_slow_ms: float, ahead: Ahead, seconds: float = math.inf
    ) -> Iterator[tuple[Route, Measurement]]:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._begin([route], too_slow_ms)
            if self._free:
                self._begin(ahead(), too_slow_ms)
            finished = list(self._collect(left))
            yield from finished
            if any(done == route for done, _ in finished):
                return

    def _begin(self, routes: Iterable[Route], too_slow_ms: float) -> None:
        for route in routes if self._free else ():
            engines = self._free[0].engines
            # Routes that share an engine take turns, so that it is built once.
            if not any(engines.same_engine(route, other) for other in self.under_way()):
                runner = self._free.pop(0)
                future = self._threads.submit(runner.measure, route, too_slow_ms)
                self._running[future] = runner, route
                if not self._free:
                    return

    def _collect(self, seconds: float = math.inf) -> Iterator[tuple[Route, Measurement]]:
        pending: list[Future[Any]] = [*self._joining, *self._running]
        if not pending:
            raise PlanforgeError(
                "\n".join(["no worker is left. Finished trials are kept.", *self._losses])
                + "\nFix: add a node with this machine's GPU and versions, and run again."
            )
        wait(pending, min(seconds, threading.TIMEOUT_MAX), return_when=FIRST_COMPLETED)
        for joined in [future for future in self._joining if future.done()]:
            runner = self._joining.pop(joined)
            with self._unless_lost():
                joined.result()
                self._free.append(runner)
        for ended in [future for future in self._running if future.done()]:
            runner, route = self._running.pop(ended)
            with self._unless_lost():
                measured = ended.result()
                self._free.insert(0, runner)
                yield route, measured

    @contextlib.contextmanager
    def _unless_lost(self) -> Iterator[None]:
        try:
            yield
        except NodeLost as error:
            self._lost(error)

    def _lost(self, error: NodeLost) -> None:
        self._losses.append(str(error))
        self._note(str(error))

    def lose(self, error: NodeLost) -> None:
        self._free.pop(0)
        self._lost(error)

    def under_way(self) -> list[Route]:
        return [route for _, route in self._running.values()]

    def settle(self) -> None:
        for runner, _ in self._running.values():
            runner.worker.interrupt()
        wait(self._running)
        for runner, _ in self._running.values():
            runner.worker.resume()
            self._free.append(runner)
        self._running.clear()

    def close(self) -> None:
        for runner in (*self._joining.values(), *(runner for runner, _ in self._running.values())):
            runner.worker.interrupt()
        self._threads.shutdown()

"""The inside of a worker process: it answers requests from its pipes until they close."""

import contextlib
import faulthandler
import functools
import gc
import itertools
import os
import signal
import site
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from planforge.backends import hardware
from planforge.backends.packed_session import open_session
from planforge.backends.protocol import (
    Backend,
    BuildRequest,
    DeviceFault,
    EngineSpec,
    NodeRefused,
    Session,
    Unavailable,
)
from planforge.backends.registry import declared, open_backend
from planforge.errors import PlanforgeError
from planforge.io import frames, records
from planforge.io.frames import Arrays
from planforge.workers import lifetime, spinning_threads
from planforge.workers.gpu_lock import GpuLock
from planforge.workers.overlapping_calls import Callers, in_host_arrays, timed_call

if TYPE_CHECKING:
    from planforge.workers.remote_store import RemoteStore

_ON_THE_DEVICE = "build load run layers stage measure keep_feeds measure_streams overlap".split()
_UNANSWERED = ("warm_up", "join_turn")  # what fails there fails again in a request that is heard


class Server:
    """Each public method is a request. `feeds` holds the arrays that came with it."""

    def __init__(self, backend_name: str, lock: GpuLock) -> None:
        self._backend_name = backend_name
        self._lock = lock
        self._has_joined = False
        self._opened: Backend | None = None
        self._sessions: dict[int, Session] = {}
        self._staged: dict[int, list[Callable[[], object]]] = {}
        self._callers: dict[int, Callers] = {}
        self.feeds: list[Arrays] = []
        self.outputs: list[Arrays] = []

    @property
    def _backend(self) -> Backend:
        self._opened = self._opened or open_backend(self._backend_name)
        return self._opened

    @functools.cached_property
    def _store(self) -> "RemoteStore":
        from planforge.workers.remote_store import RemoteStore  # it needs a POSIX system

        return RemoteStore()

    def _turn(
        self, call: str, arguments: dict[str, Any]
    ) -> contextlib.AbstractContextManager[None]:
        if call not in _ON_THE_DEVICE or self._has_joined:
            return contextlib.nullcontext()
        spec = arguments["request"]["engine"] if call == "build" else arguments.get("spec")
        device = spec["device"] if spec else self._sessions[arguments["handle"]].spec.device
        return self._lock.during(device)

    def reserve(self, device: int) -> None:
        self._lock.take(device)

    def release(self) -> None:
        self._lock.give_up()

    def place(self, name: str, files: dict[str, str]) -> object:
        return self._store.place(name, files)

    def receive(self, path: str, offset: int, digest: str | None) -> None:
        self._store.receive(path, offset, self.feeds[0]["block"].tobytes(), digest)

    def collect(self, name: str) -> object:
        return self._store.collect(name)

    def read(self, path: str, offset: int, size: int) -> None:
        self.outputs = [{"block": np.frombuffer(self._store.read(path, offset, size), np.uint8)}]

    def forget(self, names: list[str], files: list[str]) -> None:
        self._store.forget(names, files)

    def installation(self) -> list[str]:
        """Paths that change when the runtime is installed, removed or upgraded."""
        packages = [path for path in sys.path if os.path.basename(path).endswith("-packages")]
        extra = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        paths = [
            sys.executable,
            *packages,
            site.getusersitepackages(),
            *extra,
            *hardware.loaded_libraries(),
        ]
        return sorted(set(filter(None, paths)))

    def describe(self, device: int) -> object:
        return self._backend.describe(device)

    def warm_up(self, device: int) -> None:
        self._backend.warm_up(device)

    def join_turn(self, device: int) -> None:
        self._has_joined = True
        self.warm_up(device)

    def parse(self, request: object) -> None:
        self._backend.parse(records.parse(BuildRequest, request))

    def is_busy(self, device: int) -> bool:
        return declared(self._backend_name).dialect.on_gpu and hardware.is_busy(device)

    def build(self, request: object) -> None:
        """Kernel timings that were taken on a busy GPU would spoil every later build."""
        parsed = records.parse(BuildRequest, request)
        cache = Path(parsed.timing_cache) if parsed.timing_cache else None
        before = cache.read_bytes() if cache and cache.exists() else None
        was_busy = self.is_busy(parsed.engine.device)
        self._backend.build(parsed)
        if cache and cache.exists() and (was_busy or self.is_busy(parsed.engine.device)):
            cache.unlink()
            if before is not None:
                records.write_atomically(cache, before)

    def load(self, handle: int, spec: object) -> None:
        self._sessions[handle] = open_session(self._backend, records.parse(EngineSpec, spec))
        self._callers[handle] = Callers(self._sessions[handle])

    def run(self, handle: int) -> None:
        self.outputs = [self._sessions[handle].run(feed) for feed in self.feeds]

    def layers(self, spec: object) -> object:
        with tempfile.TemporaryDirectory() as scratch:
            parsed = replace(records.parse(EngineSpec, spec), max_cuda_graphs=0, profile_to=scratch)
            with contextlib.closing(open_session(self._backend, parsed)) as session:
                return session.layers(self.feeds[0])

    def command(self, request: object) -> str | None:
        return self._backend.command(records.parse(BuildRequest, request))

    def device_memory(self, handle: int) -> int:
        return self._sessions[handle].device_memory()

    @spinning_threads.waited_out()
    def stage(self, handle: int, from_host: bool) -> None:
        """Puts the feeds on the device, or into the arrays that the host's calls read."""
        session, feeds = self._sessions[handle], self._placed(handle, from_host)
        self._staged[handle] = [timed_call(session, feed, from_host) for feed in feeds]

    def keep_feeds(self, handle: int, batch: int, from_host: bool) -> None:
        self._callers[handle].keep(batch, self._placed(handle, from_host), from_host)

    @spinning_threads.waited_out()
    def measure_streams(self, handle: int, how: list[Any]) -> object:
        return self._callers[handle].measure(*how)

    def overlap(self, handle: int, streams: int, calls: int, from_host: bool) -> None:
        self.run(handle)
        feeds = self._placed(handle, from_host)
        self.outputs += self._callers[handle].least_alike(feeds, self.outputs, streams, calls)

    def _placed(self, handle: int, from_host: bool) -> list[Arrays]:
        session = self._sessions[handle]
        return [in_host_arrays(session, feed) if from_host else feed for feed in self.feeds]

    @spinning_threads.waited_out()
    def measure(
        self, handle: int, positions: list[int], warmup_s: float, seconds: float, passes: int
    ) -> list[tuple[int, float]]:
        """Times the staged calls at `positions` in turn, for at least `passes` and `seconds`."""
        calls, clock = self._staged[handle], time.perf_counter
        end, turns = clock() + warmup_s, itertools.cycle(positions)
        while clock() < end:
            calls[next(turns)]()
        timings: list[tuple[int, float]] = []
        end = clock() + seconds
        gc.disable()
        try:
            while len(timings) < passes * len(positions) or clock() < end:
                for position in positions:
                    start = clock()
                    calls[position]()
                    timings.append((position, (clock() - start) * 1000))
        finally:
            gc.enable()
        return timings

    def unload(self, handle: int) -> None:
        self._staged.pop(handle, None)
        self._callers.pop(handle).close()
        self._sessions.pop(handle).close()


def _answer(server: Server, request: dict[str, Any]) -> dict[str, Any]:
    call, arguments = request["call"], request["arguments"]
    try:
        with server._turn(call, arguments):
            return {"result": records.plain(getattr(server, call)(**arguments))}
    except Unavailable as error:
        return {"error": "unavailable", "message": str(error)}
    except (DeviceFault, MemoryError) as error:
        return {"error": "crashed", "message": str(error) or "the worker ran out of memory."}
    except NodeRefused as error:
        details = [error.node, error.op, error.reason]
        return {"error": "node", "message": str(error), "details": details}
    except PlanforgeError as error:
        return {"error": "refused", "message": str(error)}
    except OSError as error:
        return {"error": "system", "message": str(error)}
    except Exception:
        return {"error": "bug", "message": traceback.format_exc()}


def serve(backend_name: str, replies: IO[bytes]) -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    # Reading would notice a closed pipe only after a build, which can last for minutes.
    lifetime.end_with_parent()
    lifetime.end_with_input()
    lock = GpuLock(backend_name, lambda waiting: frames.write(replies, {"waiting": waiting}))
    server = Server(backend_name, lock)
    while True:
        try:
            request, server.feeds = frames.read(sys.stdin.buffer)
        except EOFError:
            os._exit(0)  # runtimes can crash or hang while the interpreter tears them down
        server.outputs = []
        answer = _answer(server, request)
        if request["call"] not in _UNANSWERED:
            frames.write(replies, answer, server.outputs)

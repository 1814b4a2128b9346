"""The tuner's end of a worker process. A crash or a hang there costs one request."""

import contextlib
import itertools
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar

from planforge.backends.protocol import (
    BackendInfo,
    BuildRequest,
    EngineSpec,
    Layer,
    NodeRefused,
    Refused,
    Unavailable,
)
from planforge.errors import PlanforgeError
from planforge.io import frames, records
from planforge.io.frames import Arrays
from planforge.workers.overlapping_calls import Traffic

# Another interpreter need not have planforge installed. It gets this package alone, not the
# folder around it, whose compiled modules would not fit. Stray prints go to the log, not the pipe.
_BOOTSTRAP = """
import importlib.util, os, sys
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = [path for path in sys.path if path]
spec = importlib.util.spec_from_file_location("planforge", sys.argv[1])
sys.modules["planforge"] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
from planforge.workers.server import serve
serve(sys.argv[2], replies)
"""


class Crashed(PlanforgeError):
    pass


class TimedOut(PlanforgeError):
    pass


class NodeLost(Unavailable):
    """A worker's machine has gone, or cannot take part. Others may go on."""


class WorkerBug(Exception):
    """Our own code raised. That stops the run, instead of posing as a bad route."""


class Interrupted(Exception):
    """Another thread no longer wants the answer."""


class Process(Protocol):
    @property
    def stdin(self) -> IO[bytes] | None: ...

    @property
    def stdout(self) -> IO[bytes] | None: ...

    def kill(self) -> None: ...

    def wait(self) -> int: ...


ENGINE_FAULTS = (Refused, Crashed, TimedOut)
_W = TypeVar("_W", bound="Worker")
_ERRORS: dict[str, type[Exception]] = {
    "unavailable": Unavailable,
    "refused": Refused,
    "node": NodeRefused,
    "crashed": Crashed,
    "system": OSError,
    "bug": WorkerBug,
}


class Worker:
    """Starts on the first request, and again after `stop` or a crash."""

    def __init__(self, backend: str, python: str | None = None, deadline_s: float = 600) -> None:
        self.deadline_s = deadline_s
        package = Path(__file__).parent.parent / "__init__.py"
        self._command = [python or sys.executable, "-c", _BOOTSTRAP, str(package), backend]
        self.on_first_wait: Callable[[], None] | None = None  # for a GPU that another is using
        self._process: Process | None = None
        self.is_interrupted = False
        self._log: IO[bytes] = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._handles = itertools.count()

    def __enter__(self: _W) -> _W:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log.close()

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            for pipe in filter(None, (process.stdout, process.stdin)):
                with contextlib.suppress(BrokenPipeError):
                    pipe.close()
            process.wait()

    def start(self) -> None:
        if not self._process:
            self._start()

    def warm_up(self, device: int) -> None:
        """Returns at once: the runtime starts while the caller does something else."""
        self._tell("warm_up", device)

    def join_turn(self, device: int) -> None:
        """Like `warm_up`, for a worker that builds while the caller's other one holds the GPU."""
        self._tell("join_turn", device)

    def _tell(self, call: str, device: int) -> None:
        process = self._process or self._start()
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):  # the next request says why
            frames.write(process.stdin, {"call": call, "arguments": {"device": device}})

    def admit(self) -> None:
        """Raises `NodeLost` if this worker cannot share a search with the others."""

    def interrupt(self) -> None:
        """From another thread: ends the request under way, and refuses others until `resume`."""
        self.is_interrupted = True
        if process := self._process:
            process.kill()

    def resume(self) -> None:
        self.stop()
        self.is_interrupted = False

    @contextlib.contextmanager
    def alone_on(self, device: int) -> Iterator[None]:
        """Keeps other workers off the GPU between requests too. Do not nest it."""
        self.request("reserve", device=device)
        process = self._process
        try:
            yield
        except BaseException:
            self.stop()
            raise
        if self._process is process:
            self.request("release")

    def take_log(self) -> str:
        """What the runtime has printed since the last call."""
        self._log.seek(0)
        text = self._log.read().decode(errors="replace")
        self._log.truncate(0)
        return text

    def installation(self) -> list[str]:
        return list(self.request("installation")[0])

    def describe(self, device: int = 0) -> BackendInfo:
        return records.parse(BackendInfo, self.request("describe", device=device)[0])

    def is_busy(self, device: int) -> bool:
        """Whether another process is at work on the GPU."""
        return bool(self.request("is_busy", device=device)[0])

    def parse(self, request: BuildRequest) -> None:
        self.request("parse", request=self._reachable_request(request))

    def layers(self, spec: EngineSpec, feed: Arrays) -> list[Layer]:
        spec = self._reachable_spec(spec)
        return records.parse(list[Layer], self.request("layers", [feed], spec=spec)[0])

    def command(self, request: BuildRequest) -> str | None:
        return self.request("command", request=request)[0] or None

    def build(self, request: BuildRequest) -> None:
        self.request("build", request=request)

    @contextlib.contextmanager
    def load(self, spec: EngineSpec) -> Iterator["LoadedEngine"]:
        handle = next(self._handles)
        self.request("load", handle=handle, spec=self._reachable_spec(spec))
        process = self._process
        try:
            yield LoadedEngine(self, handle)
        except BaseException:
            self.stop()  # after a failure, the runtime's state cannot be trusted
            raise
        if self._process is process:
            self.request("unload", handle=handle)

    def request(
        self, call: str, feeds: Sequence[Arrays] = (), **arguments: object
    ) -> tuple[Any, list[Arrays]]:
        process = self._process or self._start()
        assert process.stdin and process.stdout
        with self._watched(process, call):
            message = {"call": call, "arguments": records.plain(arguments)}
            frames.write(process.stdin, message, feeds)
            reply, outputs = frames.read(process.stdout)
        if "waiting" in reply:
            if tell := self.on_first_wait:
                self.on_first_wait = None
                tell()
            with self._watched(process, call, timed=False):  # another's build is no hang of ours
                frames.read(process.stdout)
            with self._watched(process, call):
                reply, outputs = frames.read(process.stdout)
        if "error" in reply:
            if reply["error"] == "crashed":
                self.stop()
            raise _ERRORS[reply["error"]](reply["message"], *reply.get("details", ()))
        return reply["result"], outputs

    @contextlib.contextmanager
    def _watched(self, process: Process, call: str, timed: bool = True) -> Iterator[None]:
        self._check_wanted()
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        watchdog = threading.Timer(self.deadline_s, expire)
        watchdog.daemon = True
        if timed:
            watchdog.start()
        try:
            yield
        except (EOFError, BrokenPipeError):
            code = process.wait()
            self.stop()
            self._check_wanted()
            if expired.is_set():
                raise TimedOut(
                    f"`{call}` took over {self.deadline_s:g} s and was stopped."
                ) from None
            raise Crashed(f"the worker {_ending(code)} during `{call}`.{self._tail()}") from None
        finally:
            watchdog.cancel()

    def _start(self) -> Process:
        self._check_wanted()
        self._process = self._spawn()
        return self._process

    def _check_wanted(self) -> None:
        if self.is_interrupted:
            raise Interrupted

    def _reachable_spec(self, spec: EngineSpec) -> EngineSpec:
        """With paths that the worker can read."""
        return spec

    def _reachable_request(self, request: BuildRequest) -> BuildRequest:
        return request

    def _spawn(self) -> Process:
        pipe = subprocess.PIPE
        try:
            return subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=self._log)
        except OSError as error:
            raise Unavailable(
                f"backend.python = {self._command[0]!r} cannot be started: {error.strerror}. "
                "Set it to the path of a Python 3.10 or later that has the runtime."
            ) from None

    def _tail(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return "".join(f"\n  {line[:300]}" for line in lines[-12:])


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = " (out of memory?)" if -code == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


class LoadedEngine:
    def __init__(self, worker: Worker, handle: int) -> None:
        self._worker = worker
        self._handle = handle

    def run(self, feed: Arrays) -> Arrays:
        return self._worker.request("run", [feed], handle=self._handle)[1][0]

    def stage(self, feeds: Sequence[Arrays], from_host: bool = False) -> None:
        self._worker.request("stage", feeds, handle=self._handle, from_host=from_host)

    def keep_feeds(self, batch: int, feeds: Sequence[Arrays], from_host: bool) -> None:
        """For `measure_streams` at this batch size."""
        self._worker.request(
            "keep_feeds", feeds, handle=self._handle, batch=batch, from_host=from_host
        )

    def measure_streams(
        self, batch: int, streams: int, warmup_s: float, seconds: float, calls: int
    ) -> Traffic:
        how = [batch, streams, warmup_s, seconds, calls]
        return Traffic(**self._worker.request("measure_streams", handle=self._handle, how=how)[0])

    def overlap(
        self, feeds: Sequence[Arrays], streams: int, calls: int, from_host: bool
    ) -> tuple[list[Arrays], list[Arrays]]:
        """Each feed's outputs from a call alone, and the least alike of overlapping calls."""
        arguments = {"handle": self._handle, "streams": streams, "calls": calls}
        outputs = self._worker.request("overlap", feeds, from_host=from_host, **arguments)[1]
        return outputs[: len(feeds)], outputs[len(feeds) :]

    def device_memory(self) -> int:
        return int(self._worker.request("device_memory", handle=self._handle)[0])

    def measure(
        self, positions: Sequence[int], warmup_s: float, seconds: float, passes: int
    ) -> list[tuple[int, float]]:
        arguments = {
            "positions": positions,
            "warmup_s": warmup_s,
            "seconds": seconds,
            "passes": passes,
        }
        timings = self._worker.request("measure", (), handle=self._handle, **arguments)[0]
        return [(position, milliseconds) for position, milliseconds in timings]

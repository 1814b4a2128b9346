"""A worker that shares no files with the tuner. Its code and all it reads come over its pipes."""

import functools
import itertools
import json
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from planforge.backends.protocol import BuildRequest, EngineSpec, Unavailable
from planforge.io import digests, folders, hash_cache
from planforge.workers.client import Crashed, Process, TimedOut, Worker

# ssh hands its arguments to a shell, and docker does not. This is the same program either way:
# to a shell the double quotes are quotes, and to Python they lie in comments.
STARTER = """0#"\nexec(__import__('sys').stdin.buffer.readline())#\""""
_READY = b"planforge is ready\n"
_LOADER = f"""
import importlib.abc, importlib.util, json, os, sys
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = [path for path in sys.path if path]
backend, modules = json.loads(sys.stdin.buffer.readline())
class Sent(importlib.abc.InspectLoader):
    def find_spec(self, name, *_):
        return importlib.util.spec_from_loader(name, self) if name in modules else None
    def is_package(self, name):
        return modules[name][0]
    def get_source(self, name):
        return modules[name][1]
    def get_code(self, name):
        return compile(self.get_source(name), name, "exec")
sys.meta_path.insert(0, Sent())
from planforge.workers.server import serve
replies.write({_READY!r})
replies.flush()
serve(backend, replies)
"""
_PACKAGES = ("workers", "runtime", "backends", "routes", "shapes", "io")
_BLOCK = 8 << 20
_RETRY_SECONDS = (1, 2, 4, 8)


@functools.cache
def _modules() -> dict[str, tuple[bool, str]]:
    root, modules = Path(__file__).parent.parent, {}
    for file in itertools.chain(root.glob("*.py"), *((root / p).rglob("*.py") for p in _PACKAGES)):
        name = ".".join(("planforge", *file.relative_to(root).with_suffix("").parts))
        source = file.read_text(encoding="utf-8")
        modules[name.removesuffix(".__init__")] = (file.stem == "__init__", source)
    return modules


class RemoteWorker(Worker):
    """Workers on one machine share `sending`, so that a file which all need is sent by one."""

    def __init__(
        self,
        backend: str,
        python: str | None,
        deadline_s: float,
        prefix: Sequence[str],
        sending: "threading.Lock | None" = None,
    ) -> None:
        super().__init__(backend, python, deadline_s)
        self._backend, self._prefix = backend, prefix
        self._command = [*prefix, python or "python3", "-c", STARTER]
        self._sending = sending or threading.Lock()
        self._was_reached = False
        self._there: dict[Path, tuple[str, dict[str, str]]] = {}  # by local folder: name, files
        self._builds = itertools.count()

    def _spawn(self) -> Process:
        pipe = subprocess.PIPE
        try:
            return subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=self._log)
        except OSError as error:
            raise self._unreachable(f"{error.strerror}.") from None

    def _start(self) -> Process:
        """A machine that stays away stops the run, instead of failing every route that is left."""
        pauses = list(_RETRY_SECONDS if self._was_reached else ())
        while True:
            try:
                process = super()._start()
                self._greet(process)
            except (Crashed, TimedOut) as error:
                if not pauses:
                    raise self._unreachable(str(error)) from None
                time.sleep(pauses.pop(0))
            else:
                self._was_reached = True
                return process

    def _greet(self, process: Process) -> None:
        assert process.stdin and process.stdout
        with self._watched(process, "start"):
            lines = f"exec({_LOADER!r}, {{}})\n{json.dumps([self._backend, _modules()])}\n"
            process.stdin.write(lines.encode())
            process.stdin.flush()
            while not (line := process.stdout.readline()).endswith(_READY):  # a login may print
                if not line:
                    raise EOFError

    def _unreachable(self, problem: str) -> Unavailable:
        return Unavailable(
            f"backend.command = {shlex.join(self._prefix)!r} starts no worker: {problem}\n"
            f"Check that `{shlex.join(self._command[:-2])}` starts Python 3.10 or later with "
            "NumPy, without a prompt or a terminal. backend.python names the interpreter there."
        )

    def _reachable_spec(self, spec: EngineSpec) -> EngineSpec:
        return replace(
            spec,
            folder=spec.folder and self._send_folder(spec.folder),
            plugins=tuple(map(self._send_file, spec.plugins)),
        )

    def _reachable_request(self, request: BuildRequest) -> BuildRequest:
        """What a build reads. `build` sees to what it writes."""
        refit = request.refit and replace(
            request.refit,
            engine=self._send_folder(request.refit.engine),
            weights=self._send_file(request.refit.weights),
        )
        return replace(
            request,
            graph=self._send_folder(request.graph),
            engine=self._reachable_spec(replace(request.engine, folder="")),
            timing_cache=None,
            refit=refit,
        )

    def build(self, request: BuildRequest) -> None:
        sent, number = self._reachable_request(request), next(self._builds)
        local = Path(request.engine.folder)
        engine = self._place(f"engine-{number}", local, {})
        sent = replace(sent, engine=replace(sent.engine, folder=engine))
        if request.timing_cache is None:
            self._build_and_fetch(sent, local)
            return
        cache = Path(request.timing_cache)
        cache.parent.mkdir(parents=True, exist_ok=True)
        # A snapshot, because another worker may replace the cache at any time.
        with tempfile.TemporaryDirectory(dir=cache.parent) as scratch:
            snapshot = Path(scratch)
            if cache.exists():
                folders.link_file(cache, snapshot / cache.name)
            before = hash_cache.of_each_file(snapshot)
            there = self._place(f"timing-{number}", snapshot, before)
            self._build_and_fetch(replace(sent, timing_cache=f"{there}/{cache.name}"), local)
            if self._fetch(there, snapshot / "after") not in ({}, before):
                (snapshot / "after" / cache.name).replace(cache)

    def _build_and_fetch(self, sent: BuildRequest, local: Path) -> None:
        self._forget_deleted()
        super().build(sent)
        self._fetch(sent.engine.folder, local)

    def _send_folder(self, folder: str) -> str:
        files = hash_cache.of_each_file(Path(folder))
        return self._place(digests.of_value(files), Path(folder), files)

    def _send_file(self, file: str) -> str:
        path = Path(file)
        files = {path.name: hash_cache.of_file(path)}
        return f"{self._place(digests.of_value(files), path.parent, files, path)}/{path.name}"

    def _place(
        self, name: str, local: Path, files: dict[str, str], owner: Path | None = None
    ) -> str:
        self._there[owner or local] = (name, files)
        self.start()  # not while others wait to send
        with self._sending:
            there, missing = self.request("place", name=name, files=files)[0]
            for relative in missing:
                self._upload(local / relative, f"{there}/{relative}", files[relative])
        return str(there)

    def _upload(self, file: Path, path: str, digest: str) -> None:
        with file.open("rb") as stream:
            for offset in itertools.count(0, _BLOCK):
                block = np.frombuffer(stream.read(_BLOCK), np.uint8)
                last = digest if len(block) < _BLOCK else None
                self.request("receive", [{"block": block}], path=path, offset=offset, digest=last)
                if last:
                    return

    def _fetch(self, there: str, local: Path) -> dict[str, str]:
        name = there.rpartition("/")[2]
        files: dict[str, str] = self.request("collect", name=name)[0]
        for relative, digest in files.items():
            file = local / relative
            if not file.resolve().is_relative_to(local.resolve()):
                raise OSError(f"the worker named a file outside its engine: {relative!r}")
            file.parent.mkdir(parents=True, exist_ok=True)
            if not self._link_known(digest, file):
                self._download(f"{there}/{relative}", file)
            if hash_cache.of_file(file) != digest:
                raise OSError(f"{relative} changed on its way from the worker")
        self._there[local] = (name, files)
        return files

    def _link_known(self, digest: str, destination: Path) -> bool:
        """An ONNX Runtime engine is the graph that was just sent."""
        for folder, (_, files) in self._there.items():
            for relative in (name for name in files if files[name] == digest):
                try:
                    folders.link_file(folder / relative, destination)
                except (FileNotFoundError, NotADirectoryError):
                    continue
                return True
        return False

    def _download(self, path: str, file: Path) -> None:
        with file.open("wb") as stream:
            for offset in itertools.count(0, _BLOCK):
                block = self.request("read", path=path, offset=offset, size=_BLOCK)[1][0]["block"]
                if stream.write(block.data) < _BLOCK:
                    return

    def _forget_deleted(self) -> None:
        """What the tuner has deleted goes on the other side too."""
        gone = [self._there.pop(path) for path in list(self._there) if not path.exists()]
        names = {name for name, _ in gone} - {name for name, _ in self._there.values()}
        kept = {digest for _, files in self._there.values() for digest in files.values()}
        unused = {digest for _, files in gone for digest in files.values()} - kept
        if gone:
            self.request("forget", names=sorted(names), files=sorted(unused))


def open_worker(
    backend: str, python: str | None, deadline_s: float, prefix: Sequence[str] = ()
) -> Worker:
    if prefix:
        return RemoteWorker(backend, python, deadline_s, prefix, _sending(tuple(prefix)))
    return Worker(backend, python, deadline_s)


@functools.cache
def _sending(prefix: tuple[str, ...]) -> threading.Lock:
    return threading.Lock()

"""`backend.command`, through a real sshd and through a prefix that involves no shell."""

import json
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from planforge.backends.protocol import BuildRequest, EngineSpec, RefitRequest, Unavailable
from planforge.errors import PlanforgeError
from planforge.runtime.verify import verify
from planforge.shapes.signature import Signature
from planforge.workers import remote
from planforge.workers.remote import RemoteWorker
from support import faulty, sshd
from support.faulty import tuned
from support.killing import eventually, has_ended

OFF = {"spinning": "off"}


@pytest.fixture
def uploads(monkeypatch):
    digests, upload = [], RemoteWorker._upload

    def recorded(self, file, path, digest):
        digests.append(digest)
        upload(self, file, path, digest)

    monkeypatch.setattr(RemoteWorker, "_upload", recorded)
    return digests


@pytest.mark.extended
def test_a_search_over_ssh_survives_a_dropped_connection(tmp_path, uploads):
    rules = [{"when": OFF, "build": "hang"}, {"when": {"prepacking": "off"}, "latency": 0.5}]
    project = tuned(tmp_path, rules, {"prepacking": ["on", "off"], "spinning": ["on", "off"]})

    def drop(ssh):
        for attempt in (1, 2):  # a crash is tried once more
            eventually(
                lambda n=attempt: faulty.events(tmp_path / "worker", "build").count(OFF) == n
            )
            [client] = [c for c in psutil.Process().children() if ssh[2] in c.cmdline()]
            client.kill()

    with sshd.serving(tmp_path) as ssh, ThreadPoolExecutor(1) as thread:
        project.set({"backend.command": shlex.join(ssh), "tune.search": "fast"})
        dropping = thread.submit(drop, ssh)
        manifest = verify(project.build().release)
        dropping.result()
    assert [trial["status"] for trial in project.trials] == ["passed", "crashed", "passed"]
    assert manifest.route["prepacking"] == "off"
    assert manifest.backend.versions["driver"] == "over-there"
    assert not any(b"ssh_config" in file.read_bytes() for file in project.release.iterdir())
    assert len(uploads) == len(set(uploads)) == 2  # the probe's graph and the model
    for span in faulty.events(tmp_path / "worker", "span"):
        assert Path(span["graph"]).is_relative_to(tmp_path / "cache")
        eventually(lambda span=span: has_ended(span["pid"]))


# It has no planforge but the one that it is sent, and "builds" a copy of all that it can read.
ECHO = """
import json, pathlib, sys
class Backend:
    def build(self, request):
        graph, engine, cache = map(
            pathlib.Path, (request.graph, request.engine.folder, request.timing_cache)
        )
        paths = [graph / "model.onnx", *request.engine.plugins, request.refit.weights, cache]
        paths.append(pathlib.Path(request.refit.engine, "model.plan"))
        read = {str(path): pathlib.Path(path).read_text() for path in paths}
        (engine / "model.plan").write_text(json.dumps(read))
        cache.unlink()
        cache.write_text(read[str(cache)] + "+")
def create(name):
    return Backend()
sys.modules["planforge.backends.onnxruntime.cpu_provider"] = sys.modules["__main__"]
import numpy
sys.path[:] = [path for path in sys.path if not pathlib.Path(path, "planforge").exists()]
print("Welcome to the board", flush=True)
exec(sys.argv[-1])
"""


def test_every_path_travels_and_deleted_engines_go_there_too(tmp_path, uploads, monkeypatch):
    monkeypatch.setattr(remote, "_BLOCK", 5)
    here, there = tmp_path / "here", tmp_path / "there"
    names = ("graph/model.onnx", "a b;$x.so", "weights.bin", "timing", "old/model.plan")
    for name in names:
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_text(name)
    refit = RefitRequest(str(here / "old"), str(here / "weights.bin"), ())
    prefix = ["env", f"XDG_CACHE_HOME={there}", sys.executable, "-c", ECHO]
    with RemoteWorker("ort_cpu", None, 60, prefix) as worker:
        for turn in range(3):
            engine = here / f"engine{turn}"
            engine.mkdir()
            spec = EngineSpec(str(engine), Signature((), ()), (), plugins=(str(here / names[1]),))
            cache = str(here / "timing")
            worker.build(BuildRequest(str(here / "graph"), spec, timing_cache=cache, refit=refit))
            read = json.loads((engine / "model.plan").read_text())
            assert [text.rstrip("+") for text in read.values()] == list(names)
            assert all(Path(path).is_relative_to(there) for path in read)
            os.rename(engine, tmp_path / engine.name)
    assert (here / "timing").read_text() == "timing+++"
    assert len(uploads) == len(names)
    stored = [file.read_text() for file in there.glob("planforge-worker/files/*")]
    assert sum(text.startswith("{") for text in stored) == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [("no-such-program", "No such file"), ("false", "status 1"), ("env 'a", "close the quote")],
)
def test_a_command_that_starts_no_worker(tmp_path, command, message):
    project = tuned(tmp_path, [])
    project.set({"backend.command": command})
    with pytest.raises(PlanforgeError, match=rf"(?s)backend.command.*{message}"):
        project.build(["compose"])


def test_a_machine_that_stays_away_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_RETRY_SECONDS", (0, 0))
    link = tmp_path / "link"
    link.write_text('exec "$@"')
    with RemoteWorker("ort_cpu", sys.executable, 60, ["sh", str(link)]) as worker:
        assert worker.installation()
        worker.stop()
        link.write_text("echo no route to host >&2; exit 255")
        with pytest.raises(Unavailable, match="no route to host"):
            worker.installation()

"""A worker interpreter whose ONNX Runtime misbehaves on demand.

It stands in for what cannot be had here: a kernel that crashes, hangs or miscomputes, another
driver, and latencies without noise. A rule applies when all the knobs in its `when` match.
"""

import dataclasses
import errno
import json
import os
import signal
import sys
import time
from pathlib import Path


def interpreter(folder, rules=(), driver=None, database="", gpus=(), **dialect):
    """Returns the value for `backend.python`. Calling it again changes the rules in place.

    `gpus` names the devices that it claims to have, and `dialect` how it differs from the real one.
    """
    folder.mkdir(exist_ok=True)
    config = {"rules": list(rules), "driver": driver, "database": database, "dialect": dialect}
    (folder / "rules.json").write_text(json.dumps(config | {"gpus": list(gpus)}))
    script = folder / "python"
    text = f'#!/bin/sh\n# driver {driver}\nexec "{sys.executable}" "{__file__}" "{folder}" "$@"\n'
    if not script.exists() or script.read_text() != text:
        script.write_text(text)
        script.chmod(0o755)
    return str(script)


def tuned(tmp_path, rules, knobs=None, overrides=()):
    """A project that searches two knobs, with such a worker in `tmp_path / "worker"`."""
    from support.projects import Project  # the worker runs this file, and needs none of that

    python = interpreter(tmp_path / "worker", rules)
    project = Project(
        tmp_path / "project",
        overrides=[f"backend.python={python}", "tune.budget.trials=20", *overrides],
    )
    knobs = knobs or {"spinning": ["on", "off"], "prepacking": ["on", "off"]}
    project.write("conf/space/quick.yaml", {"knobs": knobs})
    return project


def events(folder, kind):
    """The knobs of each engine that was built or measured, in order."""
    path = folder / "events.jsonl"
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [knobs for event, knobs in lines if event == kind]


def server_class(folder):
    """The inside of such a worker."""
    import numpy as np

    from planforge.backends.cuda.gpu_knobs import CUDA_GRAPH
    from planforge.backends.onnxruntime import cpu_provider
    from planforge.backends.protocol import DeviceFault, NodeRefused, Refused
    from planforge.routes.knob import Knob
    from planforge.routes.trtexec import read_knobs
    from planforge.workers import server

    config = json.loads((folder / "rules.json").read_text())

    def rules(knobs, key):
        matching = (r for r in config["rules"] if r.get("when", {}).items() <= knobs.items())
        return [rule[key] for rule in matching if key in rule]

    def record(kind, knobs):
        with (folder / "events.jsonl").open("a") as stream:
            stream.write(json.dumps([kind, knobs]) + "\n")

    buffer = {}

    class Session(cpu_provider.CpuSession):
        def _run(self, profile, feed):
            outputs = super()._run(profile, feed)
            first = next(iter(outputs.values()))
            for factor in rules(self.spec.knobs, "factor"):
                first *= factor
            for fault in rules(self.spec.knobs, "output"):
                if fault == "nan":
                    first[...] = np.nan
                elif fault == "scaled":
                    first *= 1.5
                elif fault == "slightly_off_alone" and len(first) == 1:
                    first *= 1.012
                elif fault == "row_leak" and len(first) > 1:
                    first[0] += 0.01 * first[1]
                elif (fault == "wrong_at_max" and len(first) == 32) or (
                    fault == "wrong_at_16" and len(first) == 16
                ):
                    first[-1] = 0
            return self._shared(outputs) if rules(self.spec.knobs, "shares_outputs") else outputs

        def _shared(self, outputs):
            """All streams write to one buffer, which is right until two calls overlap."""
            buffer["outputs"] = outputs
            time.sleep(0.0002)
            return buffer["outputs"]

    class Backend(cpu_provider.OrtCpu):
        poisoned = is_drafting = False

        def describe(self, device):
            info = super().describe(device)
            replay = Knob("replay", "runtime", "off", ("off", "on"), "Stands in for cuda_graph.")
            versions = info.platform.versions | {
                "driver": os.environ.get("FAULTY_DRIVER", str(config["driver"]))
            }
            platform = dataclasses.replace(info.platform, versions=versions)
            if config["gpus"]:
                name = config["gpus"][device]
                platform = dataclasses.replace(platform, device=name, compute_capability="8.9")
            dialect = dataclasses.replace(info.dialect, **config["dialect"])
            refittable = Knob("refittable", "builder", "off", ("off", "on"), "As on TensorRT.")
            graph = [CUDA_GRAPH] if dialect.on_gpu else []
            knobs = (*info.knobs, *graph, replay, refittable, *read_knobs(config["database"]))
            return dataclasses.replace(info, knobs=knobs, platform=platform, dialect=dialect)

        def build(self, request):
            record("build", request.engine.knobs)
            if self.is_drafting:
                record("draft", request.engine.knobs)
                if "memory" in rules(request.engine.knobs, "in_company"):
                    raise MemoryError
                Path(request.engine.folder, "draft").touch()
            record("timing_cache", request.timing_cache)
            if request.timing_cache:
                start = time.monotonic()
                time.sleep(sum(rules(request.engine.knobs, "build_seconds")))
                span = {"start": start, "end": time.monotonic(), "pid": os.getpid()}
                span["draft"] = self.is_drafting
                record("span", span | {"device": request.engine.device, "graph": request.graph})
            for op in rules(request.engine.knobs, "lacks_op"):
                from planforge.graph import files  # slow to import

                if op in {node.op_type for node in files.load(Path(request.graph)).graph}:
                    raise NodeRefused("the parser refused the graph.", "", op, f"it has no {op}")
            for fault in rules(request.engine.knobs, "build"):
                if fault == "segfault":
                    os.kill(os.getpid(), signal.SIGSEGV)
                elif fault == "hang":
                    time.sleep(600)
                elif fault == "bug":
                    raise KeyError("a bug of ours")
                elif fault == "await":  # until the test says so. A probe has no timing cache
                    while request.timing_cache and not (folder / "go").exists():
                        time.sleep(0.05)
                elif fault == "killed_once" and len(events(folder, "span")) == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                elif fault == "memory":
                    raise MemoryError
                elif fault == "killed":
                    os.kill(os.getpid(), signal.SIGKILL)
                elif fault == "disk_full":
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                elif fault == "sticky":
                    print("CUDA error 700", file=sys.stderr)
                    Backend.poisoned = True
            if Backend.poisoned:
                raise DeviceFault("an illegal memory access was encountered")
            super().build(request)
            if request.timing_cache and rules(request.engine.knobs, "build_luck"):
                Path(request.engine.folder, "take").write_text(str(len(events(folder, "span"))))
                Path(request.timing_cache).parent.mkdir(parents=True, exist_ok=True)
                with open(request.timing_cache, "a") as timings:
                    timings.write(f"{len(events(folder, 'span'))} " + "draft " * self.is_drafting)
            if rules(request.engine.knobs, "distinct"):  # as a compiler's engines are
                Path(request.engine.folder, "knobs").write_text(json.dumps(request.engine.knobs))

        def load(self, spec):
            for why in rules(spec.knobs, "refuse"):
                raise Refused(why)
            return Session(spec)

    class Server(server.Server):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._opened = Backend()

        def join_turn(self, device):
            super().join_turn(device)
            self._opened.is_drafting = True

        def is_busy(self, device):
            """Until so many engines have been built."""
            return any(len(events(folder, "span")) <= n for n in rules({}, "busy_until"))

        def measure(self, handle, positions, warmup_s, seconds, passes):
            knobs = self._sessions[handle].spec.knobs
            record("measure", knobs)
            latency = 10 * float(np.prod(rules(knobs, "latency")))
            if Path(self._sessions[handle].spec.folder, "draft").exists():
                latency *= float(np.prod(rules(knobs, "in_company")))
            for factors in rules(knobs, "build_luck"):  # one for each build, in order
                latency *= factors[
                    int(Path(self._sessions[handle].spec.folder, "take").read_text()) - 1
                ]
            time.sleep(sum(rules(knobs, "measure_seconds")))
            return [(position, latency) for position in positions] * passes

        def measure_streams(self, handle, how):
            """A call takes 2 ms, and 0.5 ms a row. Two streams or more do 1.5 times as many."""
            batch, streams, _, _, calls = how
            knobs = self._sessions[handle].spec.knobs
            record("measure_streams", knobs)
            each = float(np.prod(rules(knobs, "latency"))) * (2 + batch / 2) / min(streams, 1.5)
            if len(self._sessions) == 1:  # as in the search
                each *= float(np.prod(rules(knobs, "large_batches_alone"))) if batch > 2 else 1
            return {"seconds": calls * each / 1000, "call_ms": [each * streams] * calls}

    return Server


def needs_a_process(folder):
    """To crash, to hang, or to take turns on a GPU."""
    config = json.loads((folder / "rules.json").read_text())
    return bool(config["gpus"]) or any(
        rule.keys() & {"build", "build_seconds"} for rule in config["rules"]
    )


if __name__ == "__main__":
    from planforge.workers import gpu_lock, server

    server.Server = server_class(Path(sys.argv[1]))
    if json.loads(Path(sys.argv[1], "rules.json").read_text())["gpus"]:
        gpu_lock.gpu_name = lambda backend, device: gpu_lock.visible_device(device)
    bootstrap, sys.argv = sys.argv[3], ["-c", *sys.argv[4:]]
    exec(bootstrap)

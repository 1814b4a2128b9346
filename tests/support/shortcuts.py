"""What spares the stages in this process the start of a worker, and Hydra's parsing.

The same code answers. Workers that must crash or hang, and all that a command runs, are real.
"""

import json
from pathlib import Path

from planforge.config.compose import Composer
from planforge.io import digests, records
from planforge.workers import client, remote, server
from planforge.workers.gpu_lock import GpuLock
from support import faulty


class _WorkerInMemory(client.Worker):
    def __init__(self, make_server, *arguments):
        super().__init__(*arguments)
        self._new = lambda: make_server("ort_cpu", GpuLock("ort_cpu", print))
        self._server = None

    def stop(self):
        self._server = None

    def warm_up(self, device):
        pass

    def join_turn(self, device):
        self.request("join_turn", device=device)

    def request(self, call, feeds=(), **arguments):
        inside = self._server = self._server or self._new()
        inside.feeds, inside.outputs = list(feeds), []
        message = {"call": call, "arguments": records.plain(arguments)}
        reply = json.loads(json.dumps(server._answer(inside, json.loads(json.dumps(message)))))
        if "error" in reply:
            raise client._ERRORS[reply["error"]](reply["message"], *reply.get("details", ()))
        return reply["result"], inside.outputs


def _worker(backend, python, deadline_s):
    folder = Path(python or "").parent
    if backend == "ort_cpu" and python is None:
        return _WorkerInMemory(server.Server, backend, python, deadline_s)
    if (folder / "rules.json").exists() and not faulty.needs_a_process(folder):
        return _WorkerInMemory(faulty.server_class(folder), backend, python, deadline_s)
    return client.Worker(backend, python, deadline_s)


def install(patch):
    composed, compose = {}, Composer._compose

    def remembered(self, groups):
        key = digests.of_value([digests.of_folder(self._folders[0]), groups])
        if key not in composed:
            composed[key] = compose(self, groups)
        return composed[key]

    patch.setattr(Composer, "_compose", remembered)
    patch.setattr(remote, "Worker", _worker)

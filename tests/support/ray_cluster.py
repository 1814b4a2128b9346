"""A real Ray cluster on loopback that contacts nothing else. Run as a script, it is one node."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it probes a public address to learn its own
    "RES_OPTIONS": "attempts:0",  # nor does it ask a name server about this machine
    "GRPC_DNS_RESOLVER": "native",
    "RAY_AUTH_MODE": "disabled",  # or it may write a token into the home folder
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
}


class Cluster:
    """Each node has folders of its own, as if it were another machine."""

    def __init__(self, folder, sockets, port):
        self.folder, self.address = folder, f"127.0.0.1:{port}"
        self.environment = ENVIRONMENT | {"RAY_ADDRESS": self.address}
        self._head = {"head": True, "gcs_server_port": port, "temp_dir": sockets, "num_cpus": 0}
        self._nodes = {}

    def add(self, name, gpus=0, **environment):
        home = self.folder / name
        home.mkdir(parents=True)
        options = {"gcs_address": self.address, "num_cpus": 1} if self._nodes else self._head
        own = dict.fromkeys(("XDG_CACHE_HOME", "TMPDIR"), str(home))
        inherited = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        with (home / "log").open("w") as log:
            self._nodes[name] = node = subprocess.Popen(
                [sys.executable, __file__, json.dumps(options | {"num_gpus": gpus})],
                env=inherited | ENVIRONMENT | own | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        assert b"started\n" in iter(node.stdout.readline, b""), (home / "log").read_text()

    def kill(self, name):
        """Like a power cut: nothing on the node sees the rest of it go."""
        with self._nodes.pop(name) as node:
            top = psutil.Process(node.pid)
            processes = [top, *top.children(recursive=True)]
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        action(process)

    def close(self):
        for name in reversed(list(self._nodes)):
            self.kill(name)


@contextlib.contextmanager
def running(folder):
    """Its head runs no trials."""
    from support.sshd import free_port

    with (
        tempfile.TemporaryDirectory() as sockets,  # their paths must be short
        contextlib.closing(Cluster(Path(folder), sockets, free_port())) as cluster,
    ):
        cluster.add("head")
        yield cluster


def _node(options):
    from ray._private import accelerators
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    head = options.pop("head", False)
    settings = RayParams(
        node_ip_address="127.0.0.1",
        object_store_memory=100 << 20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        **options,
    )
    # Even without a dashboard or usage reports, the API server asks the clouds' metadata
    # addresses where it is, and reports that reporting is off.
    with (
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(accelerators, "get_all_accelerator_resource_names", lambda: ["GPU"]),
    ):
        node = Node(settings, head=head)
    print("started", flush=True)
    sys.stdin.read()
    node.kill_all_processes(check_alive=False)


if __name__ == "__main__":
    _node(json.loads(sys.argv[1]))

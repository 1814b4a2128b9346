"""A real S3 server on loopback."""

import contextlib
import http.client
import secrets
import socket
import subprocess
import time

from support import programs
from support.projects import ENVIRONMENT


@contextlib.contextmanager
def server(folder, bucket):
    """Yields the options of a DVC remote on it."""
    minio, password = programs.require("minio"), secrets.token_hex(16)
    (folder / "data" / bucket).mkdir(parents=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": password, "HOME": str(folder)}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    arguments = [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with subprocess.Popen(arguments, env=ENVIRONMENT | settings) as process:
        try:
            deadline = time.monotonic() + 60
            while not _is_ready(port):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield {
                "endpointurl": f"http://127.0.0.1:{port}",
                "access_key_id": "tester",
                "secret_access_key": password,
                "region": "us-east-1",
            }
        finally:
            process.kill()


def _is_ready(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as link:
        try:
            link.request("GET", "/minio/health/cluster")
            return link.getresponse().status == 200
        except OSError:
            return False

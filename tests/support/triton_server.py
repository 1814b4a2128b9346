"""The real `tritonserver`, from NVIDIA's PyTriton wheel, on a loopback port."""

import asyncio
import contextlib
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import numpy as np
import psutil

import planforge
from support import runtimes
from support.projects import ENVIRONMENT, command

# Its Python backend predates NumPy 2. Only the server sees these, so our own pins are untouched.
WHEELS = {"server": "nvidia-pytriton==0.7.0", "numpy": "numpy==1.26.4"}
VERSION = sysconfig.get_python_version()

# Stands in for the backends that the wheel lacks. Triton reads and checks the config as it is.
_STAND_IN = """
import pathlib, onnxruntime, triton_python_backend_utils as triton

class TritonPythonModel:
    def initialize(self, given):
        [file] = pathlib.Path(given["model_repository"], given["model_version"]).glob("model.*")
        self.session = onnxruntime.InferenceSession(file.read_bytes())

    def execute(self, requests):
        names = [output.name for output in self.session.get_outputs()]
        feeds = ({t.name(): t.as_numpy() for t in request.inputs()} for request in requests)
        found = (zip(names, self.session.run(names, feed)) for feed in feeds)
        return [triton.InferenceResponse([triton.Tensor(*one) for one in own]) for own in found]
"""


def install(folder):
    libc, release = platform.libc_ver()
    if libc != "glibc" or [int(n) for n in release.split(".")] < [2, 35]:
        runtimes.do_without("triton", "its wheel needs Linux with glibc 2.35")
    if sys.version_info >= (3, 13) or not sysconfig.get_config_var("Py_ENABLE_SHARED"):
        runtimes.do_without("triton", "its backend needs a shared libpython of 3.12 or earlier")
    pip = sys.executable, *"-m pip install --no-deps --no-compile --only-binary=:all:".split()
    for name, requirement in WHEELS.items():
        command(folder, *pip, "--target", name, requirement)
    home = folder / "server/pytriton/tritonserver"
    stub = home / "python_backend_stubs" / VERSION / "triton_python_backend_stub"
    shutil.copy(stub, home / "backends/python")
    for backend in ("onnxruntime", "tensorrt"):
        (home / "backends" / backend).mkdir()
        (home / "backends" / backend / "model.py").write_text(_STAND_IN)
    return folder


class Server:
    def __init__(self, url, pid):
        from tritonclient import http

        self.process = psutil.Process(pid)
        self.url, self.client = url, http.InferenceServerClient(url, network_timeout=120)

    def ask(self, model, feeds):
        """Sends all at once. Each outcome is the outputs by name, or the server's exception."""
        from tritonclient import utils
        from tritonclient.http import aio

        async def one(client, feed):
            inputs = [
                aio.InferInput(name, a.shape, utils.np_to_triton_dtype(a.dtype))
                for name, a in feed.items()
            ]
            for tensor, array in zip(inputs, feed.values(), strict=True):
                tensor.set_data_from_numpy(array)
            try:
                result = await client.infer(model, inputs)
            except utils.InferenceServerException as error:
                return error
            return {o["name"]: result.as_numpy(o["name"]) for o in result.get_response()["outputs"]}

        async def every():
            async with aio.InferenceServerClient(self.url, conn_limit=32) as client:
                return await asyncio.gather(*(one(client, feed) for feed in feeds))

        return asyncio.run(every())

    def executions(self, model):
        """How many batches Triton has passed to the model."""
        [counts] = self.client.get_inference_statistics(model)["model_stats"]
        return counts["execution_count"]


def column(items):
    """Texts or files as Triton takes them."""
    encoded = [item.encode() if isinstance(item, str) else item for item in items]
    return np.array(encoded, object).reshape(-1, 1)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving(installed, repository, old_numpy=True):
    """It loads a model when the client asks."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    home, log = installed / "server/pytriton/tritonserver", installed / f"{port}.log"
    # The backend takes the environment of the first Python on PATH, and ignores PYTHONPATH.
    venv.create(python := installed / f"python-{port}")
    ours = Path(planforge.__file__).parents[1], sysconfig.get_path("purelib")
    paths = "\n".join(map(str, [*[installed / "numpy"] * old_numpy, *ours]))
    (python / f"lib/python{VERSION}/site-packages/paths.pth").write_text(paths)
    environment = ENVIRONMENT | {
        "PATH": os.pathsep.join((str(python / "bin"), os.environ["PATH"])),
        "PYTHONPATH": "",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    options = {
        "model-repository": repository,
        "backend-directory": home / "backends",
        "model-control-mode": "explicit",
        "http-address": "127.0.0.1",
        "http-port": port,
        "allow-grpc": "false",
        "allow-metrics": "false",
        "allow-sagemaker": "false",
        "allow-vertex-ai": "false",
    }
    arguments = [home / "bin/tritonserver", *(f"--{k}={v}" for k, v in options.items())]
    with log.open("w") as output:
        process = subprocess.Popen(
            arguments, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 60
        while not ("Started HTTPService" in log.read_text() and _listens(port)):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        server = Server(f"127.0.0.1:{port}", process.pid)
        with server.client:  # Triton does not stop while a connection is open
            yield server
    finally:
        process.terminate()  # so that it frees its shared memory
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(40)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

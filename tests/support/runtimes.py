"""Which runtimes the tests can use here."""

import functools
import os

import pytest

from planforge.backends import hardware
from planforge.project.backend_probe import probe

CPU = ["ort_cpu"]
GPU = [
    pytest.param(name, marks=pytest.mark.gpu) for name in ("ort_cuda", "tensorrt", "tensorrt_rtx")
]
# TensorRT-RTX builds without a GPU.
BUILDERS = [*CPU, *GPU[:2], "tensorrt_rtx"]


def python_for(backend):
    return os.environ.get("PLANFORGE_TEST_TENSORRT_PYTHON") if backend == "tensorrt" else None


@functools.cache
def _probe(backend):
    return probe(backend, python_for(backend), 0)[0]


def require(backend, to_run=True):
    """The backend's description. Skips the test, with the reason, if it cannot be used here."""
    found = _probe(backend)
    if found.info is None or (to_run and found.problem):
        do_without(backend, found.problem)
    return found.info


def do_without(name, problem):
    """On a machine that is meant to have it, a skip would hide a failure."""
    if name in os.environ.get("PLANFORGE_TEST_REQUIRE", "").split(","):
        pytest.fail(problem)
    pytest.skip(f"{name}: {problem}")


@functools.cache
def has_gpu():
    return bool(hardware.inventory().gpus)

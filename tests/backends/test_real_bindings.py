"""The bindings of the TensorRT releases that cannot be run here. Each needs its own process."""

import os
import sys
from pathlib import Path

import pytest

from support import bindings_wheels, programs
from support.projects import command

pytestmark = pytest.mark.extended
ROOT = Path(__file__).parents[2]
JETPACK_6 = "tensorrt-cu12-bindings==10.3.0"


@pytest.mark.parametrize(
    "requirement",
    [
        pytest.param(
            "tensorrt-bindings==8.6.1",
            marks=pytest.mark.skipif(sys.version_info >= (3, 12), reason="it has no such wheel"),
        ),
        JETPACK_6,
        "tensorrt-cu13-bindings==10.16.1.11",
        "tensorrt-cu13-bindings==11.1.0.106",
        "tensorrt-cu13-bindings==11.4.0.106",
    ],
)
def test_our_code_fits_the_bindings(requirement, tmp_path):
    environment = bindings_wheels.install(requirement, tmp_path / "tensorrt")
    environment["PYTHONPATH"] += os.pathsep + str(ROOT / "pipeline")
    cases = Path(__file__).with_name("bindings_cases.py")
    options = ("-q", "--noconftest", "--tb=short", f"--basetemp={tmp_path / 'cases'}")
    assert (
        "passed"
        in command(ROOT, sys.executable, "-m", "pytest", *options, cases, **environment).stdout
    )


def test_a_system_tensorrt_is_used_and_left_alone(tmp_path):
    """As on JetPack 6, whose TensorRT is for Python 3.10 only."""
    command(tmp_path, programs.require("python3.10"), "-m", "venv", "--system-site-packages", "trt")
    python, system = tmp_path / "trt/bin/python", tmp_path / "system"
    environment = bindings_wheels.install(JETPACK_6, system, python)
    installed = command(tmp_path, python, "-m", "pip", "install", f"{ROOT}[system-cu12]").stdout
    packages = installed.rpartition("Successfully installed")[2]
    assert "cuda-bindings-12" in packages.replace("_", "-")
    assert "tensorrt" not in packages
    command(tmp_path, python, "-c", "import polygraphy.backend.trt", **environment)
    environment |= {"CUDA_VISIBLE_DEVICES": ""}
    output = command(tmp_path, "planforge", "doctor", "--python", python, **environment).stdout
    [line] = [line for line in output.splitlines() if line.startswith("tensorrt ")]
    assert "no NVIDIA GPU" in line  # so TensorRT and CUDA's bindings were imported

"""A kept release, which every later version must load. Add to `stored`; never edit it."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import planforge
from planforge.runtime.self_test import self_test
from support import encoders, graphs, programs
from support.projects import command

CHECKOUT = Path(__file__).parents[2]
RELEASE = CHECKOUT / "tests/compatibility/stored/v1/linear"
PACKED = CHECKOUT / "tests/compatibility/stored/v2/packed"
KEY = RELEASE.with_suffix(".pub")
X = [[1.0, -2.0], [3.0, 0.5]]
Y = np.maximum(np.array(X) @ [[1, 2, 3], [2, 4, -1]] + [0, -1, 0.5], 0)  # what its graph computes


@pytest.mark.filterwarnings("ignore:this release was validated on")
def test_the_first_format_still_loads_and_runs():
    with planforge.load(RELEASE, key=KEY) as engine:
        np.testing.assert_allclose(engine.run({"x": np.array(X)})["y"], Y, atol=1e-6)
    assert self_test(RELEASE, KEY, 0) < 1e-5


@pytest.mark.filterwarnings("ignore:this release was validated on")
def test_the_first_packed_format_still_loads_and_runs():
    feed, model = encoders.texts(6, 12, side="left"), encoders.encoder("offset")
    with planforge.load(PACKED) as engine:
        encoders.assert_close(engine.run(feed)["y"], graphs.run(model, feed)["y"], feed)


@pytest.mark.extended
def test_the_loader_installs_and_runs_on_python_3_10_alone(tmp_path):
    clean, scripts = {"PYTHONPATH": ""}, tmp_path / "venv/bin"
    command(tmp_path, programs.require("python3.10"), "-m", "venv", "venv", **clean)
    command(CHECKOUT, sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    [wheel] = tmp_path.glob("*.whl")

    def run(script, *arguments, **options):
        return command(tmp_path, scripts / script, *arguments, **options, **clean).stdout

    def install(*names):
        run("pip", "install", "--quiet", "--no-compile", "--disable-pip-version-check", *names)

    install(wheel, "onnxruntime")
    installed = {path.name.split("-")[0] for path in tmp_path.glob("venv/lib/*/*/*.dist-info")}
    assert not installed & {"dvc", "hydra_core", "onnx", "typer", "jinja2", "cryptography"}
    assert list(tmp_path.glob("venv/lib/*/*/planforge/runtime/manifest.schema.json"))
    program = (
        "import sys, numpy, planforge.runtime.triton_models\n"
        f"print(planforge.load(sys.argv[1]).run({{'x': numpy.array({X})}})['y'].tolist())"
    )
    output = run("python", "-c", program, RELEASE)
    np.testing.assert_allclose(json.loads(output.splitlines()[-1]), Y, atol=1e-6)
    assert "It runs here" in run("planforge", "verify", PACKED, "--run")
    verify = ("planforge", "verify", RELEASE, "--key", KEY, "--run")
    assert "Install the `signing` extra" in run(*verify, check=False)
    assert "Only `verify` and `predict` work here" in run("planforge", "doctor", check=False)
    install(f"{wheel}[signing]")
    assert "It runs here" in run(*verify)

"""The real `dvc repro`: what reruns, and what does not."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import planforge
from support import faulty, graphs
from support.projects import QUICK, Project, command

STAGES = ["export", "prepare", "calibrate", "tune", "validate", "serialize"]


def stages(*names):
    return [f"{name}@main" for name in names]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built") / "a project", with_dvc=True)
    assert project.repro() == stages(*STAGES)
    return project


@pytest.fixture
def project(built, tmp_path):
    copy = object.__new__(Project)
    copy.folder = shutil.copytree(built.folder, tmp_path / "a copy")
    return copy


def test_a_no_op_and_a_comment_rerun_nothing(project):
    assert project.repro() == []
    project.edit("conf/tune/default.yaml", "search:", "# a comment\nsearch:")
    (project.folder / "model.onnx").touch()
    assert project.repro() == []
    assert project.dvc("config", "core.analytics").stdout.strip() == "false"


def test_a_conf_edit_reruns_what_it_affects_and_undoing_it_restores(project):
    before = project.manifest
    project.edit("conf/config.yaml", "precision: fp32", "precision: fp16")
    assert project.repro() == stages("calibrate", "tune", "validate", "serialize")
    assert project.manifest["precision_share"] == {"fp16": 1.0}
    project.edit("conf/config.yaml", "precision: fp16", "precision: fp32")
    assert project.repro() == []
    assert project.manifest == before
    project.write("conf/release/default.yaml", {"metadata": {"owner": "search team"}})
    assert project.repro() == stages("serialize")


def test_new_data_spares_the_export_and_a_new_model_spares_nothing(project):
    np.savez(project.folder / "data.npz", x=graphs.normal(60, 16, seed=1))
    assert project.repro() == stages(*STAGES[1:])
    onnx.save(graphs.mlp(seed=1), project.folder / "model.onnx")
    assert project.repro() == stages(*STAGES)
    x = graphs.normal(2, 16)
    actual = planforge.load(project.release).run({"x": x})["y"]
    np.testing.assert_allclose(actual, graphs.run(graphs.mlp(seed=1), {"x": x})["y"], atol=1e-5)


def test_another_driver_reruns_only_what_depends_on_it(project, tmp_path):
    project.set({"backend.python": faulty.interpreter(tmp_path / "worker", driver="580")})
    project.repro()
    faulty.interpreter(tmp_path / "worker", driver="590")
    assert project.repro() == stages("tune", "validate", "serialize")
    assert project.manifest["backend"]["versions"]["driver"] == "590"
    faulty.interpreter(tmp_path / "worker", driver="580")
    assert project.repro() == []


def test_exp_run_agrees_with_repro(project):
    project.dvc("exp", "run", "-S", "precision=fp16", "-S", "++set.backend.options.spinning=off")
    manifest = project.manifest
    assert (manifest["route"]["precision"], manifest["backend"]["options"]) == (
        "fp16",
        {"spinning": "off"},
    )
    assert project.repro() == []
    metrics = json.loads(project.dvc("metrics", "show", "--json").stdout)
    assert (
        metrics[""]["data"]["build/main/metrics.json"]["data"]["latency_ms"]
        == manifest["latency_ms"]
    )


def test_a_config_error_has_no_traceback(project):
    project.edit("conf/profile/own.yaml", "min: 1", "min: 9")
    done = project.dvc("repro", check=False)
    assert done.returncode
    assert "profile.main.dims.N = {'min': 9, 'opt': 8, 'max': 32}: min 9 > opt 8" in done.stdout
    assert "Traceback" not in done.stdout


def test_a_wheel_makes_working_projects_anywhere(built, tmp_path):
    checkout, site = Path(planforge.__file__).parents[2], tmp_path / "site"
    command(checkout, sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        assert "planforge/template/examples/sentences.txt" in wheel.namelist()
    # PYTHONPATH comes before the editable install.
    where = command(
        tmp_path,
        sys.executable,
        "-c",
        "import planforge as p; print(p.__file__)",
        PYTHONPATH=str(site),
    )
    assert where.stdout.startswith(str(site))
    files = ("--model", built.folder / "model.onnx", "--data", built.folder / "data.npz")
    command(
        tmp_path,
        "planforge",
        "init",
        "new",
        *files,
        "tune.budget.trials=1",
        *QUICK,
        PYTHONPATH=str(site),
    )
    assert "backend: auto" not in (tmp_path / "new/conf/config.yaml").read_text()
    planforge_script = Path(sys.executable).with_name("planforge")
    output = command(
        tmp_path / "new", planforge_script, "build", PYTHONPATH=str(site), PATH="/usr/bin:/bin"
    ).stdout
    assert all(word in output for word in ("default", "tuned", "route", "limit"))
    assert planforge.load(tmp_path / "new/releases/main").run({"x": graphs.normal(1, 16)})[
        "y"
    ].shape == (1, 16)

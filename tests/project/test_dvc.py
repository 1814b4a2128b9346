"""The real `dvc repro`: what reruns, and what does not."""

import csv
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import planforge
from support import faulty, graphs, s3
from support.projects import QUICK, Project, command

STAGES = ["export", "prepare", "calibrate", "tune", "validate", "serialize"]
NO_CLOUD = {"AWS_EC2_METADATA_DISABLED": "true"}


def stages(*names):
    return [f"{name}@main" for name in names]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built") / "a project", with_dvc=True)
    assert project.repro() == stages(*STAGES)
    return project


@pytest.fixture
def project(built, tmp_path):
    return built.copy(tmp_path / "a copy")


def test_a_no_op_and_a_comment_rerun_nothing(project):
    assert project.repro() == []
    project.edit("conf/tune/default.yaml", "search:", "# a comment\nsearch:")
    (project.folder / "model.onnx").touch()
    assert project.repro() == []
    assert project.dvc("config", "core.analytics").stdout.strip() == "false"


@pytest.mark.extended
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


@pytest.mark.extended
def test_new_data_spares_the_export_and_a_new_model_spares_nothing(project):
    np.savez(project.folder / "data.npz", x=graphs.normal(60, 16, seed=1))
    assert project.repro() == stages(*STAGES[1:])
    onnx.save(graphs.mlp(seed=1), project.folder / "model.onnx")
    assert project.repro() == stages(*STAGES)
    x = graphs.normal(2, 16)
    actual = planforge.load(project.release).run({"x": x})["y"]
    np.testing.assert_allclose(actual, graphs.run(graphs.mlp(seed=1), {"x": x})["y"], atol=1e-5)


def share(project, url, **options):
    """Pushes the project, with its model and data in DVC, and returns a fresh clone."""
    lines = "".join(f"    {key} = {value}\n" for key, value in {"url": url, **options}.items())
    config = (project.folder / ".dvc/config").read_text()
    project.write(".dvc/config", f"{config}['remote \"team\"']\n{lines}")
    project.edit(".dvc/config", "[core]\n", "[core]\n    remote = team\n")
    project.dvc("add", "model.onnx", "data.npz")
    project.dvc("push", "--run-cache", **NO_CLOUD)
    commit(project)
    clone = Project.at(project.folder.with_name("a clone"))
    command(project.folder, "git", "clone", "--quiet", ".", clone.folder)
    assert not (clone.folder / "model.onnx").exists()
    return clone


def commit(project):
    command(project.folder, "git", "add", "--all")
    command(project.folder, "git", "commit", "--quiet", "-m", "Build")


@pytest.mark.extended
def test_a_clone_pulls_from_s3_and_rebuilds_nothing(project, tmp_path):
    pytest.importorskip("dvc_s3")
    with s3.server(tmp_path / "s3", "builds") as options:
        clone = share(project, "s3://builds/engines", **options)
        clone.dvc("pull", **NO_CLOUD)
    assert clone.repro() == []
    assert planforge.load(clone.release).manifest == project.manifest


@pytest.mark.extended
def test_a_clone_on_another_gpu_reruns_only_what_depends_on_it(project, tmp_path):
    project.set({"backend.python": faulty.interpreter(tmp_path / "worker", driver="580")})
    project.repro()
    clone = share(project, tmp_path / "remote")
    clone.dvc("pull", "--run-cache")
    assert clone.repro() == []
    faulty.interpreter(tmp_path / "worker", driver="590")
    assert clone.repro() == stages("tune", "validate", "serialize")
    assert clone.manifest["backend"]["versions"]["driver"] == "590"
    faulty.interpreter(tmp_path / "worker", driver="580")
    assert clone.repro() == []
    assert clone.manifest == project.manifest


LOADER = """
import numpy as np

def rows():
    yield from ({"x": row} for row in np.load("more" + ".npy"))
"""


@pytest.mark.extended
def test_a_file_that_a_loader_opens_is_a_dependency_here_and_in_a_clone(project, tmp_path):
    def save(folder, seed):
        np.save(folder / "more.npy", graphs.normal(60, 16, seed=seed))

    project.write("own.py", LOADER)
    project.write("conf/data/own.yaml", {"loader": "own:rows"})
    save(project.folder, 1)
    assert project.repro() == stages(*STAGES[1:])
    first = project.manifest
    assert project.repro() == []
    save(project.folder, 2)
    assert project.repro() == stages(*STAGES[1:])
    save(project.folder, 1)
    assert (project.repro(), project.manifest) == ([], first)
    clone = share(project, tmp_path / "remote")
    clone.dvc("pull", "--run-cache")
    assert clone.repro() == []
    (clone.folder / "reads.lock").unlink()
    save(clone.folder, 3)
    assert clone.repro() == stages(*STAGES[1:])


@pytest.mark.extended
def test_a_failed_serialize_says_how_to_get_the_release_back(project):
    before = project.manifest
    project.write("conf/release/default.yaml", {"signing_key_env": "NO_SUCH_KEY"})
    assert "`dvc checkout releases/main`" in project.dvc("repro", check=False).stdout
    project.dvc("checkout", "releases/main")
    assert project.manifest == before


@pytest.mark.extended
def test_one_target_builds_where_others_cannot(project):
    version = project.manifest["backend"]["versions"]["runtime"]
    wants = {
        "edge": {"backend.requires.version": version},
        "absent": {"backend.name": "tensorrt", "backend.python": "no-such-python"},
        "hopper": {"backend.requires.compute_capability": 9.0},
        "pinned": {"backend.requires.version": "8.6.1"},
    }
    project.params(targets={name: {"export": "main", "set": s} for name, s in wants.items()})
    assert project.repro("serialize@edge") == [f"{stage}@edge" for stage in STAGES[2:]]
    assert planforge.load(project.folder / "releases/edge").manifest["target"] == "edge"
    done = project.dvc("repro", "--keep-going", check=False)
    errors = [line for line in done.stdout.splitlines() if line.startswith("error: ")]
    assert done.returncode
    assert [line.partition(" = ")[0] for line in errors] == [
        "error: target absent: backend",
        "error: target hopper: backend.requires.compute_capability",
        "error: target pinned: backend.requires.version",
    ]
    assert errors[1].endswith("9.0: this machine has no GPU.")
    assert errors[2].endswith(f"'8.6.1': this machine has {version}.")
    assert "Running stage 'tune@" not in done.stdout


@pytest.mark.extended
def test_a_queued_sweep_shows_latency_speedup_and_accuracy(project):
    commit(project)
    before, metrics = project.manifest, "build/main/metrics.json"
    project.dvc("exp", "run", "--queue", "--name", "sweep", "-S", "precision=fp32,fp16")
    project.dvc("exp", "run", "--run-all")
    assert project.manifest == before
    table = project.dvc("exp", "show", "--csv").stdout.splitlines()
    rows = {row["precision"]: row for row in csv.DictReader(table) if row["Experiment"]}
    assert float(rows["fp32"]["latency_ms.tuned"]) == before["latency_ms"]["tuned"]
    assert float(rows["fp16"]["speedup"]) > 0
    assert float(rows["fp16"]["gates.y.relative"]) > 10 * float(rows["fp32"]["gates.y.relative"])
    half = rows["fp16"]["Experiment"]
    changed = json.loads(project.dvc("metrics", "diff", "--json", "HEAD", half).stdout)
    assert {"latency_ms.tuned", "speedup", "gates.y.relative"} <= set(changed[metrics])
    plots = json.loads(project.dvc("plots", "diff", "--json", "HEAD", half).stdout)
    assert not plots.get("errors")
    for name, column in (
        ("latency", "best_latency_ms"),
        ("speedup", "best_speedup"),
        ("accuracy", "gate_value"),
    ):
        [plot] = plots["data"][f"build/main/plots/{name}.json"]
        drawn = {row["rev"] for row in plot["content"]["data"]["values"] if row[column] >= 0}
        assert drawn == {"HEAD", half}


@pytest.mark.extended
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


@pytest.mark.extended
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

"""A slice changes with whatever the user's code read, and with nothing else."""

import json
import sys

import numpy as np
import pytest

from planforge.project import code_reads, fingerprints
from planforge.project.workspace import Workspace
from planforge_stages import __main__ as stage_command
from support import graphs
from support.projects import Project

LOADER = """
import concurrent.futures, contextlib, os, pathlib, sys, tempfile
import numpy as np

sys.path.insert(0, "lib")
import far_helper

def rows(native=None):
    "Native code would open these two."
    unseen = (native, "literal.bin")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        x = pool.submit(np.load, "in_thread" + ".npy").result()
    os.listdir("listed"), os.listdir()
    with contextlib.suppress(FileNotFoundError):
        open("optional").close()
    with open("listed_not/log", "a") as log, tempfile.NamedTemporaryFile() as scratch:
        log.write("ran")
        pathlib.Path(scratch.name).read_bytes()
    yield from ({"x": row} for row in x)
"""
METRIC = """
import pathlib

def score(outputs, labels):
    with open("scores.log", "a") as log:
        log.write("scored")
    return float(pathlib.Path("weight").read_text())
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path).build(["compose", "export"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "path_importer_cache", {})
    yield project
    for name in ("far_helper", "reading_loader", "reading_metric"):
        sys.modules.pop(name, None)


def slice_of(stage):
    return Workspace().slice(stage, "main").read_text()


def run(project, stage):
    """The slice that DVC would record, which `compose` must then write again."""
    project.build(["compose"])
    stage_command._run(stage, "main")
    recorded = slice_of(stage)
    project.build(["compose"])
    assert slice_of(stage) == recorded
    return recorded


@pytest.mark.parametrize("as_script", [False, True])
def test_what_a_loader_reads(project, as_script):
    for folder in ("lib", "listed", "listed_not"):
        (project.folder / folder).mkdir()
    for name in ("lib/far_helper.py", "listed/a", "literal.bin", "argument", "listed_not/a"):
        project.write(name, "")
    np.save("in_thread.npy", graphs.normal(20, 16))
    project.write("reading_loader.py", LOADER + "load_data = rows")
    source = {"path": "reading_loader.py"} if as_script else {"loader": "reading_loader:rows"}
    project.write("conf/data/own.yaml", source | {"loader_args": {"native": "argument"}})
    recorded = run(project, "prepare")
    [listed] = json.loads((project.folder / "reads.lock").read_text()).values()
    assert listed == ["./", "in_thread.npy", "lib/far_helper.py", "listed/", "optional"]
    read = ["in_thread.npy", "lib/far_helper.py", "listed/a", "listed/new", "optional", "new"]
    for name in (*read, "literal.bin", "argument", "listed_not/a"):
        file = project.folder / name
        before = file.read_bytes() if file.exists() else None
        file.write_text("# changed")
        project.build(["compose"])
        assert (slice_of("prepare") == recorded) == (name == "listed_not/a"), name
        file.unlink() if before is None else file.write_bytes(before)
    project.build(["compose"])
    assert slice_of("prepare") == recorded


def test_what_a_gate_reads_counts_for_the_search_and_the_verdict(project):
    project.write("reading_metric.py", METRIC)
    project.write("weight", "1")
    check = {"metric": "custom", "function": "reading_metric:score"}
    project.write("conf/gate/default.yaml", {"checks": {"own": check}})
    project.build(["compose", "prepare", "calibrate"])
    recorded = {stage: json.loads(run(project, stage))["files"] for stage in ("tune", "validate")}
    assert all(json.loads(slice_of(stage))["files"] == recorded[stage] for stage in recorded)
    project.write("weight", "2")
    project.build(["compose"])
    assert all(json.loads(slice_of(stage))["files"] != recorded[stage] for stage in recorded)


def test_a_file_that_changes_during_the_stage_is_read_again(project):
    project.write("reading_loader.py", "def rows():\n    return open('a').close()\n")
    project.write("conf/data/own.yaml", {"loader": "reading_loader:rows"})
    project.write("a", "early")
    project.build(["compose"])
    with code_reads.recorded(Workspace(), print, "prepare", "main"):
        sys.path.insert(0, str(project.folder))
        __import__("reading_loader").rows()  # as PyTorch calls `forward`, not through our code
        project.write("a", "later on")
    recorded = slice_of("prepare")
    project.build(["compose"])
    assert "what the code reads" in recorded and slice_of("prepare") != recorded


@pytest.mark.parametrize(
    ("package", "file", "reruns"),
    [
        ("planforge", "release/report/page.html.jinja", ["serialize"]),
        ("planforge", "cli/main.py", ["serialize"]),
        ("planforge", "search/auto.py", ["tune", "validate", "serialize"]),
        ("planforge", "graph/edit.py", list(stage_command.STAGES[1:])),
        ("planforge_stages", "tune.py", ["tune"]),
    ],
)
def test_an_edit_of_planforge_reruns_the_stages_that_use_it(monkeypatch, package, file, reruns):
    before = {stage: fingerprints.code(stage) for stage in stage_command.STAGES[1:]}
    assert file in fingerprints._sources(package)
    monkeypatch.setitem(fingerprints._sources(package), file, "edited")
    assert [stage for stage, one in before.items() if fingerprints.code(stage) != one] == reruns


def test_no_stage_imports_what_its_fingerprint_leaves_out():
    import grimp

    graph = grimp.build_graph("planforge", "planforge_stages", cache_dir=None)
    for stage, unused in fingerprints.UNUSED.items():
        called = graph.find_modules_directly_imported_by(f"planforge_stages.{stage}")
        # The gates' dry run may stop `prepare`, but has no say in what it writes.
        aside = ("project", "cli", *(("accuracy", "validation") if stage == "prepare" else ()))
        called = {name for name in called if name.split(".")[1] not in aside}
        reached = called.union(*map(graph.find_upstream_modules, called))
        assert not {name.split(".")[1] for name in reached} & {*unused}, stage

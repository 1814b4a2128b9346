"""`tune.executor=ray`, on a real cluster of several nodes."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from planforge.errors import ConfigError
from planforge.runtime.verify import verify
from support import faulty, ray_cluster
from support.faulty import tuned
from support.killing import eventually, has_ended
from support.projects import ENVIRONMENT

BEFORE = ("compose", "export", "prepare", "calibrate")
OFF = {"spinning": "off"}


@pytest.mark.extended
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the `ray` extra")
def test_a_search_outlives_a_node_and_leaves_out_one_that_differs(tmp_path):
    knobs = {name: ["on", "off"] for name in ("memory_arena", "prepacking", "spinning")}
    rules = [{"when": OFF, "latency": 0.5}, {"when": {"prepacking": "off"}, "latency": 1.1}]
    project, worker = tuned(tmp_path, [], knobs, ["tune.executor=ray"]), tmp_path / "worker"
    project.set({"tune.search": "full"})
    faulty.interpreter(worker, [*rules, {"build": "await"}], gpus=["A"])
    project.build(BEFORE)
    log = tmp_path / "tune.log"

    def nodes():
        return [
            Path(s["graph"]).relative_to(tmp_path).parts[0] for s in faulty.events(worker, "span")
        ]

    with ray_cluster.running(tmp_path) as cluster, log.open("w") as output:
        cluster.add("odd", gpus=1, FAULTY_DRIVER="older")
        cluster.add("doomed", gpus=1)
        cluster.add("twin", gpus=2)
        command = [sys.executable, "-m", "planforge_stages", "tune", "main"]
        environment = ENVIRONMENT | cluster.environment | {"PYTHONUNBUFFERED": "1"}
        run = subprocess.Popen(command, cwd=project.folder, env=environment, stdout=output)
        try:
            eventually(lambda: "doomed" in nodes() and "no part" in log.read_text(), 120)
            cluster.kill("doomed")
            (worker / "go").touch()
            assert run.wait(120) == 0
        finally:
            run.kill()
        for span in faulty.events(worker, "span"):
            eventually(lambda span=span: has_ended(span["pid"]))
    assert "its driver is older" in log.read_text()
    assert "is lost" in log.read_text()
    assert set(nodes()) == {"doomed", "twin"}
    assert len(nodes()) == len(project.trials) + 1 == 9  # the lost trial ran again, and no other
    assert {trial["status"] for trial in project.trials} <= {"passed", "slow"}
    assert "taking turns" not in log.read_text()  # each worker has a GPU of its own
    models = {f.stat().st_ino: f.read_bytes() for f in tmp_path.glob("twin/**/model.onnx")}
    assert len(models) == len(set(models.values())) > 0  # a node's workers link to one copy
    route = verify(project.build(["validate", "serialize"]).release).route
    assert (route["spinning"], route["prepacking"]) == ("off", "on")


def test_without_ray_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match="`ray` extra"):
        tuned(tmp_path, [], overrides=["tune.executor=ray"]).build()

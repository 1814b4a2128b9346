"""Which precision ships, and what a user is told when none can."""

import numpy as np
import pytest
import yaml

from planforge.errors import PlanforgeError
from support import faulty, graphs
from support.projects import Project


def classifier_with_a_fragile_layer():
    """One channel of `h` dwarfs the others, and the next layer ignores it."""
    text = """g (float[N,32] x) => (float[N,32] y) {
        a = MatMul(x, w0)
        h = MatMul(a, w1)
        fragile = MatMul(h, w2)
        b = MatMul(fragile, w0)
        y = MatMul(b, w0)
    }"""
    w0 = np.linalg.qr(graphs.normal(32, 32))[0]
    w1, w2 = w0.copy(), w0.copy()
    w1[:, 0] *= 300
    w2[0] = 0
    return graphs.model(text, w0=w0, w1=w1, w2=w2)


def project_with(tmp_path, rules, *overrides, limit=0.1, compiles=False):
    python = faulty.interpreter(tmp_path / "worker", rules, compiles=compiles)
    overrides = [f"backend.python={python}", "tune.budget.trials=20", *overrides]
    model, data = classifier_with_a_fragile_layer(), {"x": graphs.normal(400, 32)}
    project = Project(tmp_path / "project", model, data, overrides)
    project.write("conf/space/quick.yaml", {"knobs": {"calibration": "max"}})
    project.write("conf/gate/default.yaml", {"checks": {"relative": {"limit": limit}}})
    return project


def int8_latency(factor):
    higher = ({"when": {"int8_rung": str(n)}, "latency": 1 + n / 10} for n in range(1, 6))
    return [{"when": {"precision": "int8"}, "latency": factor}, *higher]


def test_the_fastest_rung_that_passes_ships_and_the_manifest_says_what_stayed_high(tmp_path):
    manifest = (
        project_with(tmp_path, int8_latency(0.5), "precision=auto", limit=0.2).build().manifest
    )
    assert manifest["precision_share"] == {"int8": 0.8, "fp32": 0.2}
    assert list(manifest["kept_high"]) == ["fragile_node"]
    assert "error on the outputs" in manifest["kept_high"]["fragile_node"]


def test_a_quantized_engine_that_is_slower_never_ships(tmp_path):
    project = project_with(tmp_path, int8_latency(1.3), "precision=auto", limit=10).build()
    assert "passed" in {t["status"] for t in project.trials if t["route"]["precision"] == "int8"}
    assert project.manifest["precision_share"] == {"fp32": 1.0}


def test_where_builds_are_slow_simulation_spares_the_failing_rung(tmp_path):
    project = project_with(
        tmp_path,
        int8_latency(0.5),
        "precision=int8",
        "tune.budget.trials=2",
        limit=0.2,
        compiles=True,
    )
    built = [t for t in project.build().trials if t["route"]["precision"] == "int8"]
    assert [(t["route"]["int8_rung"], t["status"]) for t in built] == [("1", "passed")]


def test_simulation_cannot_pass_an_engine(tmp_path):
    rules = [{"when": {"precision": "int8"}, "latency": 0.5, "output": "scaled"}]
    project = project_with(tmp_path, rules, "precision=auto", limit=0.2, compiles=True)
    assert project.build().manifest["route"]["precision"] != "int8"


def test_when_nothing_passes_the_printed_pins_mend_it(tmp_path):
    project = project_with(tmp_path, [], "precision=int8", "space.knobs.int8_rung=0", limit=0.2)
    with pytest.raises(PlanforgeError, match=r"conf/precision/int8.yaml") as failure:
        project.build()
    lines = "pin:" + str(failure.value).partition("\npin:")[2]
    assert yaml.safe_load(lines) == {"pin": {"fp32": ["fragile_node"]}}
    project.write("conf/precision/int8.yaml", f"name: int8\n{lines}")
    assert project.build().manifest["kept_high"] == {"fragile_node": "fp32: precision.pin"}


@pytest.mark.parametrize(
    ("precision", "message"),
    [
        ({"name": "int8", "pin": {"fp32": ["fragil"]}}, "matches no node"),
        ({"name": "fp16", "pin": {"fp32": ["*"]}}, "none of the model's compute can run in fp16"),
        ({"name": "fp8"}, r"ort_cpu .* has no fp8"),
    ],
)
def test_a_precision_that_cannot_be_had_is_refused(tmp_path, precision, message):
    project = Project(tmp_path, classifier_with_a_fragile_layer(), {"x": graphs.normal(40, 32)})
    project.write("conf/precision/fp32.yaml", precision)
    with pytest.raises(PlanforgeError, match=message):
        project.build()


def test_timing_anew_keeps_an_engine_whose_ladder_is_not_yet_known_again(tmp_path):
    project = project_with(tmp_path, int8_latency(0.5), "precision=auto", limit=0.2).build()
    winner, builds = project.manifest["changes"], len(faulty.events(tmp_path / "worker", "build"))
    assert "int8_rung" in winner
    project.set({"tune": {"objective": {"inputs": "host"}}})
    assert project.build().manifest["changes"] == winner
    again = faulty.events(tmp_path / "worker", "build")[builds:]
    assert not [knobs for knobs in again if winner.items() <= knobs.items()]

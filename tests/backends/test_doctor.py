"""Telling users what works on their machine."""

from dataclasses import replace

import numpy as np
import pytest

from planforge.backends import hardware
from planforge.backends.protocol import Refused
from planforge.backends.settings import BackendSettings
from planforge.cli.doctor_command import doctor
from planforge.errors import PlanforgeError
from planforge.project import backend_probe
from planforge.project.backend_probe import Probe, Prober
from planforge.project.contract import examination
from planforge.project.contract.cases import CASES
from planforge.workers.client import LoadedEngine
from support import runtimes


@pytest.fixture
def probes(monkeypatch):
    """The CPU works, and nothing else is installed."""
    found = {"ort_cpu": Probe("ort_cpu", runtimes.require("ort_cpu"))}

    def probe(name, *_):
        return found.get(name, Probe(name, problem="it is absent.")), None

    monkeypatch.setattr(backend_probe, "probe", probe)
    return found


def refuse(bench):
    raise Refused("first line\nsecond line")


@pytest.mark.parametrize("spoil", [lambda y: y * 1.02, lambda y: y * np.nan, lambda y: y[:1]])
def test_a_wrong_answer_is_broken_and_spoils_no_other_case(probes, monkeypatch, capsys, spoil):
    run = LoadedEngine.run

    def spoilt(engine, feed):
        outputs = run(engine, feed)
        return outputs if "s" in feed else {"y": spoil(outputs["y"])}

    cases = {name: CASES[name] for name in ("dynamic shapes", "shape tensors", "refit")}
    monkeypatch.setattr(examination, "CASES", {"refusing": refuse, **cases})
    monkeypatch.setattr(LoadedEngine, "run", spoilt)
    with pytest.raises(PlanforgeError, match=r"refusing on ort_cpu, dynamic shapes on ort_cpu\."):
        doctor(full=True)
    output = " ".join(capsys.readouterr().out.split())
    assert "shape tensors works" in output
    assert "refit skipped ort_cpu does not have this" in output
    assert "Refused: first line second line" in output


def test_a_tensorrt_that_fails_beside_a_gpu_is_broken(probes, monkeypatch):
    monkeypatch.setattr(examination, "CASES", {})
    doctor(full=True)
    info = probes["ort_cpu"].info
    platform = replace(info.platform, compute_capability="9.0")
    info = replace(info, platform=platform, dialect=replace(info.dialect, compiles=True))
    probes["tensorrt"] = Probe("tensorrt", info, "it crashed.")
    with pytest.raises(PlanforgeError, match=r"broken: tensorrt\."):
        doctor(full=True)


def test_auto_says_once_why_it_passed_over_a_gpu(probes, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "driver_version", lambda: "580.1")
    prober = Prober(None, "")
    assert {prober.choose(BackendSettings()).name for _ in range(2)} == {"ort_cpu"}
    assert capsys.readouterr().err.splitlines() == [
        f"backend=auto passed over {name}: it is absent."
        for name in ("tensorrt", "tensorrt_rtx", "ort_cuda")
    ]

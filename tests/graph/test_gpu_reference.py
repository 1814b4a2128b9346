"""The reference on a GPU. The CPU stands in for one, and goes wrong on demand."""

import numpy as np
import onnx
import pytest

from planforge.backends.local_tools import PlainSession
from planforge.backends.protocol import Refused
from planforge.graph import gpu_reference
from planforge.graph.reference import Reference
from support import graphs
from support.runtimes import require


def runs(tmp_path, monkeypatch, on_gpu, count=20):
    """For each run, whether the CPU's own outputs came back."""
    onnx.save(graphs.mlp(), tmp_path / "model.onnx")
    cpu, feed = PlainSession(tmp_path / "model.onnx"), {"x": graphs.normal(2, 16)}

    class Gpu:
        def run(self, feed, outputs):
            return {name: on_gpu(values) for name, values in cpu.run(feed, outputs).items()}

    monkeypatch.setattr(gpu_reference, "open_on_gpu", lambda file: Gpu())
    reference = Reference(tmp_path)
    return [
        np.array_equal(reference.run(feed, "it")["y"], cpu.run(feed)["y"]) for _ in range(count)
    ]


def refuse(values):
    raise Refused("no kernel")


def test_the_cpu_checks_ever_fewer_runs_of_a_gpu_that_agrees(tmp_path, monkeypatch):
    from_cpu = runs(tmp_path, monkeypatch, lambda values: values * np.float32(1 + 1e-6))
    assert [number for number, is_cpu in enumerate(from_cpu, 1) if is_cpu] == [1, 2, 3, 4, 8, 16]


@pytest.mark.parametrize(
    "fault", [lambda a: a * 1.001, lambda a: a * np.nan, lambda a: a[:1], refuse]
)
def test_nothing_of_a_gpu_that_differs_is_used(tmp_path, monkeypatch, fault):
    assert all(runs(tmp_path, monkeypatch, fault))


@pytest.mark.gpu
def test_a_real_gpu_computes_in_true_fp32(tmp_path):
    require("ort_cuda")
    text = "g (float[N,2048] x) => (float[N,2048] y) { y = MatMul(x, w) }"
    onnx.save(graphs.model(text, w=graphs.normal(2048, 2048)), tmp_path / "model.onnx")
    feed = {"x": graphs.normal(64, 2048)}
    with gpu_reference.allowed(0):
        session = gpu_reference.open_on_gpu(tmp_path / "model.onnx")
    on_gpu = session.run(feed)
    on_cpu = PlainSession(tmp_path / "model.onnx").run(feed)
    assert gpu_reference.agree(on_gpu, on_cpu)
    assert session._session.get_providers()[0] == "CUDAExecutionProvider"

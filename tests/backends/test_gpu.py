"""What only a real GPU can show."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import planforge
from planforge.backends.protocol import Refused
from planforge.shapes.settings import DimRange, ProfileSettings
from support import graphs, runtimes
from support.projects import Project, command
from support.variants import Calibrated

pytestmark = pytest.mark.gpu
both = pytest.mark.parametrize("backend", ["ort_cuda", "tensorrt"])


@both
@pytest.mark.parametrize("limit", [2, 32])
def test_cuda_graphs_follow_new_values_and_shapes(bench, limit):
    profiles = {
        "small": ProfileSettings(dims={"N": DimRange(1, 2, 4)}),
        "large": ProfileSettings(dims={"N": DimRange(5, 8, 8)}),
    }
    spec = bench.build(graphs.cnn(), profiles, knobs={"cuda_graph": "on"})
    with bench.load(spec, max_cuda_graphs=limit) as engine:
        for seed, size in enumerate([1, 8, 1, 3, 8, 6, 3, 1]):
            feed = {"image": graphs.normal(size, 3, 16, 16, seed=seed)}
            expected = graphs.run(graphs.cnn(), feed)["scores"]
            np.testing.assert_allclose(engine.run(feed)["scores"], expected, atol=5e-3)


@both
def test_nodes_kept_in_fp32_do_not_overflow(bench, tmp_path):
    text = """g (float[N,16] x) => (float[N,16] y) {
        h = MatMul(x, w)
        squared = Mul(h, h)
        mean = ReduceMean<axes=[-1]>(squared)
        root = Sqrt(mean)
        y = Div(h, root)
    }"""
    model, x = graphs.model(text, w=graphs.normal(16, 16, scale=100)), graphs.normal(24, 16)
    dialect = runtimes.require(bench.backend).dialect
    variant, folder = Calibrated(tmp_path, model, {"x": x}).variant(dialect, precision="fp16")
    with bench.load(bench.build(folder, variant=variant)) as engine:
        expected = graphs.run(model, {"x": x[:8]})["y"]
        np.testing.assert_allclose(engine.run({"x": x[:8]})["y"], expected, atol=1e-2)


@pytest.mark.parametrize("backend", ["ort_cuda"])
def test_a_node_on_the_cpu_is_an_error(bench):
    text = "g (float[N,4,4] x) => (float[N] y) { r = Relu(x)  y = Det(r) }"
    with (
        pytest.raises(Refused, match=r"y_node \(Det\)"),
        bench.load(bench.build(graphs.model(text))),
    ):
        pass
    with bench.load(bench.build(graphs.model(text), knobs={"cpu_nodes": "on"})) as engine:
        assert engine.run({"x": np.eye(4, dtype=np.float32)[None]})["y"].tolist() == [1]


@pytest.mark.parametrize("backend", ["tensorrt"])
def test_the_timing_cache_is_kept_and_extended(bench, tmp_path):
    cache = tmp_path / "timing" / "cache"
    bench.build(graphs.mlp(), timing_cache=str(cache))
    first = cache.stat().st_size
    bench.build(graphs.cnn(), timing_cache=str(cache))
    second = cache.stat().st_size
    bench.build(graphs.mlp(), timing_cache=str(cache))
    assert first < second <= cache.stat().st_size


DEPLOYMENT = """
import json, sys
sys.path.insert(0, sys.argv[1])
import numpy as np, planforge
from planforge.backends.cuda import cuda_api as cuda
cuda.Device(0).activate()
stream = cuda.Stream()
with planforge.load(sys.argv[2], stream=stream.handle, max_cuda_graphs=2) as engine:
    outputs = [engine.run({"x": np.ones((n, 16), np.float32)})["y"][-1] for n in (1, 2, 3, 4, 1)]
    print(json.dumps([np.array(outputs).tolist(), engine._session.captured_graphs]))
"""


@both
def test_a_release_runs_on_a_users_stream_with_a_bounded_graph_cache(backend, tmp_path):
    runtimes.require(backend)
    python = runtimes.python_for(backend)
    overrides = [f"backend={backend}", "precision=fp16", "space.knobs.cuda_graph=on"]
    project = Project(tmp_path, overrides=overrides + [f"backend.python={python}"] * bool(python))
    project.build()
    source = Path(planforge.__file__).parent.parent
    printed = command(tmp_path, python or sys.executable, "-c", DEPLOYMENT, source, project.release)
    outputs, captured = json.loads(printed.stdout.splitlines()[-1])
    expected = graphs.run(graphs.mlp(), {"x": np.ones((5, 16), np.float32)})["y"]
    np.testing.assert_allclose(outputs, expected, atol=2e-2)
    assert captured == 2

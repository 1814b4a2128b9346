"""What every backend must do."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from planforge.backends.protocol import Refused
from planforge.losses import relative_error
from planforge.project.contract.bench import TOLERANCES, Bench, Lacking
from planforge.project.contract.cases import CASES
from planforge.shapes.profile import Range
from planforge.shapes.settings import DimRange, ProfileSettings
from support import attention_graphs, graphs, runtimes
from support.variants import Calibrated

builders = pytest.mark.parametrize("backend", runtimes.BUILDERS)
runners = pytest.mark.parametrize("backend", runtimes.CPU + runtimes.GPU)
TOKENS = {"main": ProfileSettings(dims={"N": DimRange(1, 4, 8), "L": DimRange(2, 12, 16)})}
IMAGES = {"main": ProfileSettings(dims={"N": DimRange(1, 4, 8)})}
MODELS = {
    "cnn": (graphs.cnn, lambda n: {"image": graphs.normal(n, 3, 16, 16)}, IMAGES),
    "transformer": (graphs.transformer, graphs.tokens, TOKENS),
}


def assert_matches(engine, model, feed, tolerance=5e-3):
    actual, expected = engine.run(feed), graphs.run(model, feed)
    assert list(actual) == list(expected)
    for name, values in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (values.dtype, values.shape)
        assert relative_error(actual[name].astype(float), values.astype(float)) <= tolerance


class BuildingBench(Bench):
    def compare(self, spec, *_):
        assert Path(spec.folder, "model.plan").stat().st_size


@builders
@pytest.mark.parametrize("case", CASES)
def test_what_doctor_tries(backend, workers, tmp_path, case):
    only_builds = backend == "tensorrt_rtx" and not runtimes.has_gpu()
    if only_builds and case in ("fp8", "refit", "stripped plans"):
        pytest.skip("it needs a GPU")
    info = runtimes.require(backend, to_run=not only_builds)
    try:
        CASES[case]((BuildingBench if only_builds else Bench)(workers[backend], info, tmp_path))
    except Lacking as reason:
        pytest.skip(str(reason))


@builders
def test_describes_itself(backend):
    info = runtimes.require(backend, to_run=False)
    assert info.platform.name == backend
    assert info.platform.versions["runtime"][0].isdigit()
    assert "fp32" in info.dialect.precisions
    assert len({knob.name for knob in info.knobs}) == len(info.knobs)
    assert all(knob.default in knob.values for knob in info.knobs if knob.values)


@builders
@pytest.mark.parametrize("precision", list(TOLERANCES))
@pytest.mark.parametrize("kind", MODELS)
def test_builds_and_runs_our_graphs(bench, tmp_path, kind, precision):
    make, samples, profiles = MODELS[kind]
    info = runtimes.require(bench.backend, to_run=False)
    if precision not in (*info.dialect.precisions, *info.dialect.on_request):
        pytest.skip(f"{bench.backend} has no {precision} here")
    variant, folder = Calibrated(tmp_path, make(), samples(96)).variant(
        info.dialect, precision=precision
    )
    # In the CNN, INT4 applies to the classifier alone, and FP8 to all but the stem.
    assert variant.precision_share[precision] > (0 if (kind, precision) == ("cnn", "int4") else 0.8)
    knobs = {"compute_capability": "89"} if bench.backend == "tensorrt_rtx" else {}
    spec = bench.build(folder, profiles, {} if runtimes.has_gpu() else knobs, variant)
    [file] = Path(spec.folder).iterdir()
    assert file.name == ("model.plan" if "tensorrt" in bench.backend else "model.onnx")
    assert file.stat().st_size > 10_000
    if bench.backend != "tensorrt_rtx" or runtimes.has_gpu():
        with bench.load(spec) as engine:
            for size in (1, 8, 3):
                assert_matches(engine, make(), samples(size), TOLERANCES[precision])


REWRITTEN = {
    "token": (graphs.token_classifier, lambda _: {"x": graphs.normal(40, 6, 64)}),
    "text": (attention_graphs.attention, attention_graphs.feed),
    "patches": (
        lambda: attention_graphs.attention(keep=attention_graphs.EVERYTHING, stride=4),
        attention_graphs.feed,
    ),
    "positions": (graphs.positions, lambda _: {"x": graphs.normal(24, 12, 16)}),
    "cnn": (graphs.exported_cnn, lambda _: {"image": graphs.normal(24, 3, 16, 16)}),
}


@builders
@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("kind", REWRITTEN)
def test_builds_and_runs_a_graph_with_every_rewrite(bench, tmp_path, kind, precision):
    info = runtimes.require(bench.backend, to_run=False)
    if precision not in (*info.dialect.precisions, *info.dialect.on_request):
        pytest.skip(f"{bench.backend} has no {precision} here")
    make, samples = REWRITTEN[kind]
    model, feed = make(), samples(make())
    calibrated = Calibrated(tmp_path, model, feed)
    traits = calibrated.facts.traits
    rewrites = {k.name: "on" for k in info.knobs if k.layer == "graph" and k.matters(traits)}
    for name in ("pack_tokens", "narrow_inputs"):  # they change the inputs, and have own tests
        rewrites.pop(name, None)
    rewrites |= {"fused_attention": "packed"} if "fused_attention" in rewrites else {}
    variant, folder = calibrated.variant(info.dialect, precision=precision, **rewrites)
    assert any(name.endswith("/token") for name in variant.node_names) == (kind == "token")
    assert "rows_node" not in variant.node_names
    only_builds = bench.backend == "tensorrt_rtx" and not runtimes.has_gpu()
    knobs = {"compute_capability": "89"} if only_builds else {}
    if bench.backend == "ort_cuda":
        knobs = {"cuda_graph": "on", "nhwc": "on" if kind == "cnn" else "off"}
    spec = bench.build(folder, IMAGES, knobs, variant)
    assert any(Path(spec.folder).iterdir())
    if not only_builds:
        with bench.load(spec) as engine:
            for size in (4, 1, 4):
                some = {name: array[size:][:size] for name, array in feed.items()}
                assert_matches(engine, model, some, TOLERANCES[precision])


@builders
def test_a_refused_node_is_named(bench):
    model = graphs.model("g (float[N,4] x) => (float[N,4] y) { r = Relu(x)  y = acme.Mystery(r) }")
    with pytest.raises(Refused, match=r"y_node|Mystery") as refusal, bench.load(bench.build(model)):
        pass
    assert "tensorrt" not in bench.backend or "y_node" in str(refusal.value)


@builders
def test_every_knob_value_builds(bench):
    """Those of TensorRT's that need files which its wheels lack are left out."""
    knobs = runtimes.require(bench.backend, to_run=False).knobs
    numbers = {"workspace_mb": "256", "aux_streams": "2", "threads": "1", "memory_limit_mb": "2048"}
    numbers |= {"timing_iterations": "2", "max_tactics": "4", "tiling_l2_mb": "8"}
    numbers |= {"builder_threads": "2"}
    skipped = {"cudnn", "cublas", "cublas_lt", "version_compatible", "refittable", "strip_weights"}
    skipped.add("require_timing_cache")  # a case of the contract gives it one
    chosen = {"optimization_level": "1", "compute_capability": "89"}
    changes = {}
    for knob in knobs:
        if (
            not knob.unavailable
            and knob.name not in skipped
            and knob.layer in ("builder", "runtime")
        ):
            others = [value for value in knob.values if value != knob.default]
            changes[knob.name] = chosen.get(knob.name) or numbers.get(knob.name) or others[0]
    spec = bench.build(graphs.cnn(), knobs=changes)
    assert any(Path(spec.folder).iterdir())
    if bench.backend != "tensorrt_rtx":
        with bench.load(spec) as engine:
            assert_matches(engine, graphs.cnn(), {"image": graphs.normal(2, 3, 16, 16)})


@builders
def test_a_plugin_library_is_loaded(bench, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    marker, library = tmp_path / "loaded", tmp_path / "libplugin.so"
    source = f"""#include <stdio.h>
        __attribute__((constructor)) void mark(void) {{ fclose(fopen("{marker}", "w")); }}
        void *RegisterCustomOps(void *options, void *api) {{ return 0; }}"""
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=source, text=True, check=True)
    spec = bench.build(graphs.mlp(), plugins=(str(library),))
    if "ort" in bench.backend:
        with bench.load(spec):
            pass
    assert marker.exists()
    absent = (str(tmp_path / "absent.so"),)
    with (
        pytest.raises(Refused, match="absent"),
        bench.load(bench.build(graphs.mlp(), plugins=absent)),
    ):
        pass


@runners
def test_several_profiles_and_shapes_outside_them(bench):
    profiles = {
        "small": ProfileSettings(dims={"N": DimRange(1, 2, 4)}),
        "large": ProfileSettings(dims={"N": DimRange(8, 16, 16)}),
    }
    with bench.load(bench.build(graphs.mlp(), profiles)) as engine:
        for size in (16, 1, 8, 4):
            assert_matches(engine, graphs.mlp(), {"x": graphs.normal(size, 16)})
        with pytest.raises(Refused, match=r"'x' has shape \[6, 16\]; profile 'small'"):
            engine.run({"x": graphs.normal(6, 16)})


@runners
def test_odd_names_and_integer_and_boolean_tensors(bench):
    text = """g (int64[N,4] ids, bool[N,4] keep, float gain)
    => (int64[N,4] kept, bool[N,4] big, float[N,4] y) {
        kept = Where(keep, ids, zero)
        values = Gather(table, ids)
        y = Mul(values, gain)
        big = Greater(y, gain)
    }"""
    names = {"ids": "in:0", "keep": "a/b[0]", "y": "x y"}
    model = graphs.rename(graphs.model(text, zero=[0], table=np.arange(9.0)), names)
    ids = np.arange(8).reshape(2, 4)
    feed = {"in:0": ids, "a/b[0]": ids % 3 == 0, "gain": np.array(2, np.float32)}
    with bench.load(bench.build(model)) as engine:
        assert_matches(engine, model, feed, tolerance=0)
        widened = engine.run(feed | {"in:0": ids.astype(np.int32)})
        assert widened["kept"].tolist() == [[0, 0, 0, 3], [0, 0, 6, 0]]


@runners
def test_shape_tensor_input(bench):
    text = "g (float[1] x, int64[2] s) => (float[A,B] y) { y = Expand(x, s) }"
    profiles = {"main": ProfileSettings(values={"s": Range((1, 1), (2, 2), (4, 4))})}
    seven = np.array([7], np.float32)
    with bench.load(bench.build(graphs.model(text), profiles)) as engine:
        for shape in ([2, 3], [4, 1]):
            assert (
                engine.run({"x": seven, "s": np.array(shape)})["y"].tolist()
                == np.full(shape, 7).tolist()
            )
        with pytest.raises(Refused, match=r"'s' has values \[5, 1\]"):
            engine.run({"x": seven, "s": np.array([5, 1])})


@runners
def test_timing_covers_each_staged_batch(bench):
    with bench.load(bench.build(graphs.mlp())) as engine:
        engine.stage([{"x": graphs.normal(size, 16)} for size in (1, 8, 3)])
        timings = engine.measure([0, 1, 2], warmup_s=0.01, seconds=0, passes=4)
    assert [position for position, _ in timings] == [0, 1, 2] * 4
    assert min(milliseconds for _, milliseconds in timings) > 0

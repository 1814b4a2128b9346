"""Our TensorRT code against one release's real bindings. `test_real_bindings.py` runs this."""

import inspect
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorrt as trt

from planforge.backends.cuda import cuda_api
from planforge.backends.protocol import BuildRequest, EngineSpec, RefitRequest, Refused
from planforge.backends.registry import open_backend
from planforge.io import frames
from planforge.shapes.profile import Profile, Range
from planforge.shapes.signature import Signature, TensorSpec
from support import hollow_tensorrt, refitting, tensorrt11

VERSION = tuple(map(int, trt.__version__.split(".")[:2]))
SIGNATURE = Signature(*((TensorSpec(name, "float32", ("N", 4)),) for name in "xy"))
PROFILES = (Profile("main", {"x": Range((1, 4), (2, 4), (8, 4))}),)
FEED, ONES = {"x": np.ones((2, 4), np.float32)}, np.ones(2, np.float32)
from_10 = pytest.mark.skipif(VERSION < (10,), reason="it came with TensorRT 10")


def no_layers(index):
    raise IndexError


@pytest.fixture(autouse=True)
def _driver(monkeypatch):
    monkeypatch.setattr(cuda_api, "driver", hollow_tensorrt.Driver(real=cuda_api.driver))


@pytest.fixture
def hollow(monkeypatch):
    answers = {
        "Builder.max_threads": 1,
        "INetworkDefinition.num_inputs": 1,
        "INetworkDefinition.__getitem__": no_layers,
        "ITensor.name": "x",
        "ITensor.shape": (-1, 4),
        "ITensor.is_shape_tensor": False,
        "IBuilderConfig.all_build_routes": tensorrt11.DATABASE,
        "ICudaEngine.num_io_tensors": 2,
        "ICudaEngine.get_tensor_name": "xy".__getitem__,
        "ICudaEngine.get_tensor_dtype": trt.float32,
        "IExecutionContext.get_tensor_shape": (1, 4),
        "Refitter.get_all_weights": ["w"],
        "Refitter.get_missing_weights": [],
        "Refitter.get_all": (["dense"], [trt.WeightsRole.BIAS]),
        "Refitter.get_weights_prototype": trt.Weights(ONES),
        "ParserError.desc": "it is odd",
        "ParserError.node_name": "first",
    }
    made = hollow_tensorrt.Hollow(trt, answers)
    for name in hollow_tensorrt.MADE_BY_US:
        if hasattr(trt, name):
            monkeypatch.setattr(trt, name, made.image(name))
    return made


@pytest.fixture
def backend():
    return open_backend("tensorrt")


@pytest.fixture
def build(hollow, backend, tmp_path):
    def run(knobs=(), **more):
        folder = tmp_path / f"engine{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        spec = EngineSpec(str(folder), SIGNATURE, PROFILES, dict(knobs))
        backend.build(BuildRequest(str(tmp_path / "graph"), spec, ("first",), **more))
        return spec

    (tmp_path / "graph").mkdir()
    (tmp_path / "graph/model.onnx").touch()
    return run


def test_what_this_version_has_is_found(hollow, backend):
    info = backend.describe(0)
    since = {"strip_weights": (10, 0), "require_timing_cache": (10, 0), "max_tactics": (10, 4)}
    since |= {"tiling": (10, 8), "tiling_l2_mb": (10, 8)}
    lacking = {name for name, first in since.items() if first > VERSION}
    lacking |= {"cublas", "cublas_lt", "cudnn"} if VERSION >= (11,) else set()
    assert {knob.name for knob in info.knobs if knob.unavailable} == lacking
    assert any(knob.layer == "compiler" for knob in info.knobs) == (VERSION >= (11, 1))
    newer = {"bf16", "fp8", "int4"} if VERSION >= (10,) else set()
    assert set(info.dialect.precisions) == {"fp32", "tf32", "fp16", "int8", *newer}


def test_every_value_of_every_knob_reaches_the_config(hollow, backend, build):
    def settings(knobs):
        hollow.calls.clear()
        build(knobs)
        plain = (int, str, trt.BuilderFlag, trt.ProfilingVerbosity, trt.HardwareCompatibilityLevel)
        plain += (getattr(trt, "TilingOptimizationLevel", int),)
        return [(n, a) for n, given in hollow.calls for a in given if isinstance(a, plain)]

    for knob in backend.describe(0).knobs:
        if knob.layer != "runtime" and not knob.unavailable:
            needs = {"tiling": "fast"} if knob.name == "tiling_l2_mb" else {}
            others = set(knob.values or ["7"]) - {knob.default}
            for value in others:
                assert settings(needs | {knob.name: value}) != settings(needs), (knob.name, value)


def test_a_build_keeps_its_timings_and_streams_its_plan_where_it_can(hollow, build, tmp_path):
    hollow.answers["Builder.build_serialized_network_to_stream"] = lambda *a: a[2].write(b"stream")
    for _ in range(2):
        spec = build(timing_cache=str(tmp_path / "cache"), precisions=("fp16", "int8"))
    assert hollow.arguments("ITimingCache.combine")
    plan = Path(spec.folder, "model.plan").read_bytes()
    assert plan == (b"stream" if VERSION >= (10, 16) else b"plan")


def test_a_layer_is_pinned_or_may_decompose(hollow, build):
    layer = object.__new__(hollow.image("ILayer"))
    hollow.answers |= {"INetworkDefinition.__getitem__": [layer].__getitem__}
    hollow.answers |= {"ILayer.num_outputs": 1, "ITensor.dtype": trt.float32}
    hollow.answers["ILayer.type"] = getattr(trt.LayerType, "ATTENTION_INPUT", None)
    with pytest.MonkeyPatch.context() as patch:
        if VERSION >= (10, 16):
            patch.setattr(trt, "IAttentionInputLayer", hollow.image("IAttentionInputLayer"))
        build(precisions=("fp16",), keep_fp32=("x",))
    assert hollow.arguments("IAttention.decomposable") == [(True,)] * (VERSION >= (10, 16))
    assert ((trt.float32,) in hollow.arguments("ILayer.precision")) == (VERSION < (10,))


@pytest.mark.parametrize("graphs", ["on", "off"])
def test_a_plan_is_loaded_run_and_profiled(hollow, backend, build, graphs):
    session = backend.load(build({"cuda_graph": graphs}))
    assert session.run(FEED)["y"].shape == (1, 4)
    assert session.captured_graphs == (graphs == "on")
    hollow.answers |= {f"ICudaEngine.device_memory_size{end}": 4096 for end in ("", "_v2")}
    assert session.device_memory() >= 4096
    session.layers(FEED)
    [(profiler,)] = hollow.arguments("IExecutionContext.profiler")
    assert isinstance(profiler, trt.IProfiler)


def test_an_output_of_unknown_size_gets_an_allocator(hollow, backend, build):
    hollow.answers["IExecutionContext.get_tensor_shape"] = (-1, 4)
    backend.load(build()).run(FEED)
    [(_, allocator)] = hollow.arguments("IExecutionContext.set_output_allocator")
    assert isinstance(allocator, trt.IOutputAllocator)


def test_a_plan_is_refitted(hollow, backend, build, tmp_path):
    with (tmp_path / "weights.bin").open("wb") as stream:
        frames.write(stream, None, [{"w": ONES}])
    earlier = build({"refittable": "on"})
    build(refit=RefitRequest(earlier.folder, str(tmp_path / "weights.bin"), ("w",)))
    refitter = backend.load(earlier).refitter(True, 2, lambda refit: refit())
    refitter.set({"w": ONES})
    refitter.set_by_role("dense", "bias", ONES)
    refitter.apply()
    assert len(hollow.arguments("Refitter.refit_cuda_engine")) == 2


@from_10
@pytest.mark.parametrize(
    ("kind", "dtype", "stored"),
    [
        ("BF16", "bfloat16", b"\x80\x3f\x00\xc0"),
        ("FP8", "float8_e4m3fn", b"\x38\xc0"),
        ("INT4", "int4", b"\xe1"),
    ],
)
def test_weights_of_types_that_numpy_lacks(hollow, backend, build, kind, dtype, stored):
    kind = getattr(trt.DataType, kind)
    hollow.answers["Refitter.get_weights_prototype"] = trt.Weights(kind, 0, 2)
    refitter = backend.load(build({"refittable": "on"})).refitter(
        False, None, lambda refit: refit()
    )
    refitter.set({"w": np.array([1, -2], getattr(ml_dtypes, dtype))})
    [(_, weights)] = hollow.arguments("Refitter.set_named_weights")
    assert (weights.dtype, weights.size, refitter._converted[0].tobytes()) == (kind, 2, stored)
    refitter.set({"w": cuda_api_array(dtype)})
    refitter.unset("w")
    refitter.apply(stream=1)


def cuda_api_array(dtype):
    described = {"shape": (2,), "typestr": getattr(ml_dtypes, dtype), "data": (4096, False)}
    return type("OnDevice", (), {"__cuda_array_interface__": described})()


def test_a_null_object_is_a_refusal(backend, tmp_path):
    """The real constructors fail here, over the empty libraries."""
    spec = EngineSpec(str(tmp_path), SIGNATURE, PROFILES)
    with pytest.raises(Refused, match="could not start its builder"):
        backend.build(BuildRequest(str(tmp_path), spec))
    with pytest.raises(Refused, match="could not start its runtime"):
        backend.load(spec)


def raises(*_):
    raise RuntimeError("Error in set optimization profile async.")


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"OnnxParser.parse_from_file": False}, "could not read the graph"),
        ({"OnnxParser.parse_from_file": False, "OnnxParser.num_errors": 1}, "'first': it is odd"),
        (
            {
                "Builder.build_serialized_network": None,
                "Builder.build_serialized_network_to_stream": False,
            },
            "could not build",
        ),
        ({"Runtime.deserialize_cuda_engine": None}, "could not load"),
        ({"IExecutionContext.set_optimization_profile_async": raises}, "could not create"),
        ({"IExecutionContext.set_input_shape": False}, "refused input 'x'"),
        ({"IExecutionContext.execute_async_v3": False}, "could not run"),
        pytest.param(
            {"OnnxParserRefitter.refit_from_file": False, "OnnxParserRefitter.num_errors": 1},
            "could not take the weights(?s:.*)it is odd",
            marks=from_10,
        ),
    ],
)
def test_a_failure_is_a_refusal(hollow, backend, build, answers, message):
    hollow.answers |= answers
    with pytest.raises(Refused, match=message):
        backend.load(build({"strip_weights": "on" if VERSION >= (10,) else "off"})).run(FEED)


def test_the_doubles_have_only_what_the_real_classes_have():
    library, _ = refitting.library_and_engine(old=VERSION < (10,))
    for name, double in vars(library.trt).items():
        for member in (m for m in dir(double) if inspect.isclass(double) and m[0] != "_"):
            real, own = getattr(getattr(trt, name), member), getattr(double, member)
            if inspect.isfunction(own):
                count = len(inspect.signature(own).parameters) - 1
                counts = {len(parameters) for parameters, _ in hollow_tensorrt.signatures(real)}
                assert counts & {count, count - len(own.__defaults__ or ())}, f"{name}.{member}"
    if VERSION >= (11, 1):
        routes, route = trt.IBuilderConfig.all_build_routes, trt.IBuilderConfig.build_route
        assert (hollow_tensorrt.signatures(routes.fget), routes.fset) == ([([], "str")], None)
        assert hollow_tensorrt.signatures(route.fset) == [([("arg1", "str", False)], "None")]

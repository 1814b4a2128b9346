"""What our TensorRT code does around a build, with the real TensorRT-RTX."""

import io
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from planforge.backends.protocol import BuildRequest, EngineSpec, Platform, Refused
from planforge.backends.registry import BACKENDS, open_backend
from planforge.backends.tensorrt import plan_file
from planforge.errors import PlanforgeError
from planforge.graph import files
from planforge.shapes.settings import DimRange, ProfileSettings
from planforge.shapes.signature import Signature
from support import block_graphs, encoders, graphs, programs, runtimes
from support.variants import TYPED, Calibrated

on_rtx = pytest.mark.parametrize("backend", ["tensorrt_rtx"])
TWO_LOADS = """
import gc, sys
from planforge.backends.registry import open_backend
first, second = open_backend("tensorrt_rtx"), open_backend("tensorrt_rtx")
for backend in (first, second):
    backend._open_builder(0)
del first, backend
gc.collect()
second._library.load_plugins(sys.argv[1:])
second._library.trt.get_plugin_registry().load_library("absent.so")  # it logs an error
assert second._library.errors
"""


def test_the_logger_outlives_its_backend_and_a_plugin_is_loaded_once(tmp_path):
    runtimes.require("tensorrt_rtx", to_run=False)
    source = '#include <stdio.h>\n__attribute__((constructor)) void f(void) { puts("opened"); }'
    one, copy = tmp_path / "one.so", tmp_path / "copy.so"
    compiler = [programs.require("cc"), "-shared", "-fPIC", "-xc", "-", "-o", one]
    subprocess.run(compiler, input=source, text=True, check=True)
    copy.write_bytes(one.read_bytes())
    done = subprocess.run([sys.executable, "-c", TWO_LOADS, one, copy], capture_output=True)
    assert (done.returncode, done.stdout.count(b"opened")) == (0, 1), done.stderr


@on_rtx
def test_attention_builds_where_no_fused_kernel_fits(bench):
    inputs = ", ".join(f"float[N,2,8,16] {name}" for name in "qkv")
    text = f"g ({inputs}) => (float[N,2,8,16] y) {{ y = Attention(q, k, v) }}"
    assert Path(bench.build(graphs.model(text, 23)).folder, "model.plan").stat().st_size


@pytest.mark.extended
@on_rtx
@pytest.mark.parametrize("spelling", ["eager", "legacy_sdpa"])
@pytest.mark.parametrize(
    ("route", "op", "count"),
    [
        ("precision=int8 blocks=whole smoothing=0.5 residuals=on", "QuantizeLinear", 16),
        ("precision=fp8 blocks=whole", "QuantizeLinear", 14),
        ("precision=fp16 native_attention=on", "Attention", 1),
    ],
)
def test_attention_builds_in_the_forms_that_fuse(bench, tmp_path, spelling, route, op, count):
    proto = block_graphs.encoder(spelling, blocks=1, length="S")
    knobs = dict.fromkeys(("lean_shapes", "plain_attention", "lean_masks"), "on")
    knobs |= dict(pair.split("=") for pair in route.split())
    model = Calibrated(tmp_path, proto, graphs.tokens(24))
    variant, folder = model.variant(TYPED, {"fp16": ["y_node"]}, **knobs)
    assert sum(node.op_type == op for node in files.load(folder).graph) == count
    sizes = ProfileSettings(dims={"N": DimRange(1, 4, 8), "S": DimRange(2, 12, 64)})
    assert Path(bench.build(folder, {"main": sizes}, variant=variant).folder, "model.plan").exists()


@on_rtx
@pytest.mark.extended
@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        (("learned", "added", "first"), "fp16"),
        (("offset", "filled", "mean"), "int8"),
        (("rotary", "window", "tokens"), "fp16"),
        (("relative", "added", "last"), "fp32"),
    ],
)
def test_a_packed_graph_builds(bench, kind, precision):
    spec = bench.build_packed(encoders.encoder(*kind), precision)
    assert Path(spec.folder, "model.plan").stat().st_size


@on_rtx
def test_a_refusal_names_the_op_and_says_why(bench):
    with pytest.raises(Refused, match=r"'y_node' \(Det\): TensorRT does not have this op"):
        bench.build(graphs.model("g (float[N,4,4] x) => (float[N] y) { y = Det(x) }"))


@on_rtx
def test_a_shape_tensor_of_rank_two_is_not_built_for_the_wrong_values(bench):
    text = "g (float[N] x, int64[1,2] s) => (float[A,B] y) { t = Reshape(s, m)  y = Expand(x, t) }"
    with pytest.raises(Refused, match="takes input 's' for a shape tensor"):
        bench.build(graphs.model(text, m=[-1]))


@on_rtx
@pytest.mark.parametrize(("threads", "message"), [("0", "1 or more"), ("9" * 12, "does not take")])
def test_a_number_that_tensorrt_would_ignore_is_refused(bench, threads, message):
    with pytest.raises(Refused, match=message):
        bench.build(graphs.mlp(), knobs={"builder_threads": threads})


def test_a_full_disk_is_not_blamed_on_the_route(tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError("No space left on device")

    runtimes.require("tensorrt_rtx", to_run=False)
    rtx = open_backend("tensorrt_rtx")
    builder, library = rtx._open_builder(0), rtx._library
    network = builder.create_network(0)
    tensor = network.add_input("x", library.trt.float32, (2,))
    network.mark_output(network.add_unary(tensor, library.trt.UnaryOperation.EXP).get_output(0))
    monkeypatch.setattr(Path, "open", lambda *_: Full())
    with pytest.raises(OSError, match="No space left"):
        config = builder.create_builder_config()
        plan_file.compile_into(tmp_path / "plan", library, builder, network, config)


def test_the_command_has_the_limits_and_loads_each_kind_of_plugin(tmp_path):
    runtimes.require("tensorrt_rtx", to_run=False)
    (tmp_path / "new.so").write_bytes(b"\0getCreators\0")
    (tmp_path / "old.so").write_bytes(b"\0getPluginRegistry\0")
    knobs = {"tiling_l2_mb": "2", "max_tactics": "5", "require_timing_cache": "on"}
    spec = EngineSpec("", Signature((), ()), (), knobs)
    spec = replace(spec, plugins=(f"{tmp_path}/new.so", f"{tmp_path}/old.so"))
    assert set(shlex.split(open_backend("tensorrt_rtx").command(BuildRequest("", spec)))) >= {
        "--l2LimitForTiling=2097152",
        "--maxTactics=5",
        "--errorOnTimingCacheMiss",
        "--decomposableAttentions=*",
        f"--dynamicPlugins={tmp_path}/new.so",
        f"--staticPlugins={tmp_path}/old.so",
    }


def test_a_version_compatible_plan_reaches_one_major_version_ahead():
    def check(*versions):
        built, here = (Platform("tensorrt", {"runtime": v}, "GPU", "9.0") for v in versions)
        BACKENDS["tensorrt"].check_compatible(built, {"version_compatible": "on"}, here)

    check("8.6.1", "10.16.1")
    check("10.3.0", "11.4.0")
    for pair in (("8.6.1", "11.0.0"), ("11.1.0", "10.16.1")):
        with pytest.raises(PlanforgeError, match="Build the release again"):
            check(*pair)

"""The model repository, read back with Triton's own schema."""

import json
import shutil

import numpy as np
import pytest
from google.protobuf import text_format

from planforge.backends.protocol import Platform
from planforge.errors import PlanforgeError
from planforge.io import digests, records
from planforge.release.describing import engine_dtypes
from planforge.release.triton.protobuf_schema import model_config
from planforge.release.triton.repository import add_model
from planforge.runtime.verify import verify
from planforge.shapes.signature import Signature
from support import graphs
from support.projects import Project, command

IDS, SCALE, HIDDEN, TOP = "in:0", 'x "y"\\', "past.0.key", "a/b"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model = graphs.model(
        """g (int64[N,L] ids, float[N,1,1] scale) => (float[N,L,8] hidden, int64[N] top) {
            rows = Gather(table, ids)
            hidden = Mul(rows, scale)
            top = ReduceMax<axes=[1], keepdims=0>(ids)
        }""",
        table=graphs.normal(50, 8),
    )
    graphs.rename(model, {"ids": IDS, "scale": SCALE, "hidden": HIDDEN, "top": TOP})
    data = {IDS: graphs.tokens(60)["input_ids"], SCALE: graphs.normal(60, 1, 1)}
    options = {"threads": 1, "graph_optimization": "basic", "spinning": "off"}
    options["skip_layer_norm_fusion"] = "off"
    overrides = [f"backend.options.{name}={value}" for name, value in options.items()]
    folder = tmp_path_factory.mktemp("triton")
    return Project(folder, model, data, [*overrides, "tune.budget.trials=1"]).build()


@pytest.fixture
def release(built, tmp_path):
    return shutil.copytree(built.release, tmp_path / "release")


def read(model):
    return text_format.Parse((model / "config.pbtxt").read_text(), model_config().ModelConfig())


def tensors(entries):
    return {e.name: (model_config().DataType.Name(e.data_type), list(e.dims)) for e in entries}


def serve(release, settings="", name=None, version=1):
    (release.parent / "own.pbtxt").write_text(settings)
    notes, own = [], release.parent / "own.pbtxt"
    model = add_model(release, release.parent / "models", name, version, own, None, notes.append)
    return read(model), notes


def relabel(release, backend, version="10.3.0", options=None, **changes):
    """Makes it the release of a GPU backend. Nothing here deserializes a plan."""
    found = verify(release)
    if backend.startswith("tensorrt"):
        (release / "model.onnx").rename(release / "model.plan")
    manifest, platform = records.plain(found), Platform(backend, {"runtime": version}, "GPU")
    (release / "manifest.json").unlink()
    manifest["backend"] |= {
        "name": backend,
        "versions": platform.versions,
        "options": options or {},
    }
    manifest["engine_dtypes"] = engine_dtypes(platform, Signature(found.inputs, found.outputs))
    manifest |= {"files": digests.of_each_file(release), "route": {}, **changes}
    (release / "manifest.json").write_text(json.dumps(manifest))
    return release


def profile(name, batch, length):
    corners = list(zip(("min", "opt", "max"), batch, length, strict=True))
    shapes = {
        IDS: {corner: [n, size] for corner, n, size in corners},
        SCALE: {corner: [n, 1, 1] for corner, n, _ in corners},
    }
    return {"name": name, "shapes": shapes, "values": {}}


def test_the_config_has_the_engines_tensors_and_the_users_settings(built, tmp_path):
    (tmp_path / "own.pbtxt").write_text(
        "max_batch_size: 16 dynamic_batching { preferred_batch_size: [4, 8] }"
        "instance_group { count: 3 }"
    )
    options = ("--name", "encoder", "--version", "7", "--config", "own.pbtxt")
    output = command(tmp_path, "planforge", "triton", built.release, "models", *options).stdout
    config = read(tmp_path / "models/encoder")
    assert (config.name, config.platform, config.max_batch_size) == (
        "encoder",
        "onnxruntime_onnx",
        16,
    )
    assert tensors(config.input) == {IDS: ("TYPE_INT64", [-1]), SCALE: ("TYPE_FP32", [1, 1])}
    assert tensors(config.output) == {HIDDEN: ("TYPE_FP32", [-1, 8]), TOP: ("TYPE_INT64", [1])}
    assert [output.HasField("reshape") for output in config.output] == [False, True]
    assert list(config.dynamic_batching.preferred_batch_size) == [4, 8]
    [group] = config.instance_group
    assert (group.count, group.kind) == (3, group.KIND_CPU)
    assert config.parameters["intra_op_thread_count"].string_value == "1"
    assert config.optimization.graph.level == -1
    assert "no setting for spinning=off" in output
    assert "no setting for skip_layer_norm_fusion=off" in output
    feed = {IDS: np.array([[3, 9]]), SCALE: np.ones((1, 1, 1), np.float32)}
    assert graphs.run(tmp_path / "models/encoder/7/model.onnx", feed)[TOP] == [9]


@pytest.mark.parametrize(("version", "kind"), [("8.6.1", "TYPE_INT32"), ("10.3.0", "TYPE_INT64")])
def test_a_plans_integers_are_as_wide_as_its_tensorrt_made_them(release, version, kind):
    config, notes = serve(relabel(release, "tensorrt", version))
    assert (config.platform, config.max_batch_size) == ("tensorrt_plan", 32)
    assert tensors(config.input)[IDS] == (kind, [-1])
    assert tensors(config.output)[TOP] == (kind, [1])
    assert not config.optimization.cuda.graphs
    assert version in notes[0]


def test_every_profile_is_served_with_a_cuda_graph(release):
    profiles = [profile("short", (1, 8, 32), (4, 8, 16)), profile("long", (1, 2, 8), (17, 32, 64))]
    relabel(release, "tensorrt", options={"cuda_graph": "on"}, profiles=profiles)
    config, _ = serve(release, "instance_group { count: 2 gpus: [1] }")
    assert config.max_batch_size == 8  # larger batches of long inputs would fit no profile
    [group] = config.instance_group
    assert (group.kind, list(group.gpus), list(group.profile)) == (group.KIND_GPU, [1], ["0", "1"])
    graph_specs = config.optimization.cuda.graph_spec
    every_batch = [(size, [length]) for length in (8, 32) for size in range(1, 9)]
    assert [(g.batch_size, list(g.input[IDS].dim)) for g in graph_specs] == every_batch


def test_a_long_range_of_batches_gets_a_bounded_number_of_graphs(release):
    profiles = [profile("main", (2, 100, 512), (8, 8, 8))]
    config, _ = serve(relabel(release, "tensorrt", options={"cuda_graph": "on"}, profiles=profiles))
    sizes = [spec.batch_size for spec in config.optimization.cuda.graph_spec]
    assert sizes == [*range(2, 34), 100, 512]


def test_a_profile_that_triton_could_not_load_is_left_out(release):
    profiles = [profile("many", (16, 16, 32), (8, 8, 8)), profile("few", (2, 4, 8), (8, 8, 8))]
    relabel(release, "tensorrt", options={"cuda_graph": "on"}, profiles=profiles)
    with pytest.raises(PlanforgeError, match=r"names profile '0'. Use 1\."):
        serve(release, 'max_batch_size: 4 instance_group { profile: "0" }')
    with pytest.raises(PlanforgeError, match="no profile takes a batch of 1"):
        serve(release, "max_batch_size: 1")
    config, notes = serve(release, "max_batch_size: 4")
    assert list(config.instance_group[0].profile) == ["1"]
    assert [spec.batch_size for spec in config.optimization.cuda.graph_spec] == [2, 3, 4]
    assert "'many' is left out" in notes[-1]


def test_a_plugin_that_triton_would_not_register_is_refused(release):
    manifest = json.loads((relabel(release, "tensorrt") / "manifest.json").read_text())
    manifest["backend"]["plugins"] = ["plugins/libp.so"]
    (release / "plugins").mkdir()

    def serve_with(symbols):
        (release / "plugins/libp.so").write_bytes(symbols)
        manifest["files"]["plugins/libp.so"] = digests.of_file(release / "plugins/libp.so")
        (release / "manifest.json").write_text(json.dumps(manifest))
        return serve(release)

    with pytest.raises(PlanforgeError, match=r"libp.so registers nothing"):
        serve_with(b"getCreators\0")
    assert "plugins=" in serve_with(b"getCreators\0getPluginRegistry\0")[1][-1]


def test_a_fixed_batch_is_not_batched(release):
    relabel(release, "tensorrt", profiles=[profile("main", (4, 4, 4), (4, 8, 16))])
    with pytest.raises(PlanforgeError, match="cannot batch"):
        serve(release, "dynamic_batching {}")
    config, _ = serve(release)
    assert (config.max_batch_size, tensors(config.input)[IDS][1]) == (0, [4, -1])


def test_the_cuda_providers_options_are_passed_on(release):
    options = {"tf32": "off", "nhwc": "on", "cuda_graph": "on"}
    config, notes = serve(relabel(release, "ort_cuda", options=options))
    [cuda] = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0", "prefer_nhwc": "1"})
    assert "cuda_graph=on" in notes[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": "max_batch_size: 33"}, "take 1 to 32"),
        ({"settings": "dynamic_batchin {}"}, "dynamic_batchin"),
        ({"settings": "dynamic_batching { preferred_batch_size: 64 }"}, "Use 1 to 32"),
        ({"settings": 'input { name: "x" }'}, "comes from the engine"),
        ({"settings": "instance_group { kind: KIND_GPU }"}, "Use KIND_CPU"),
        ({"name": "../up"}, "cannot name a model"),
    ],
)
def test_settings_that_cannot_work_write_nothing(release, arguments, message):
    with pytest.raises(PlanforgeError, match=message):
        serve(release, **arguments)
    assert not (release.parent / "models").exists()


@pytest.mark.parametrize(
    ("backend", "options", "message"),
    [("tensorrt", {"strip_weights": "on"}, "unfilled"), ("tensorrt_rtx", {}, "no backend")],
)
def test_what_triton_cannot_run_is_refused(release, backend, options, message):
    with pytest.raises(PlanforgeError, match=message):
        serve(relabel(release, backend, options=options))


def test_versions_are_added_and_nothing_is_overwritten(release):
    serve(release)
    serve(release, version=2)
    model = release.parent / "models/main"
    assert sorted(path.name for path in model.iterdir()) == ["1", "2", "config.pbtxt"]
    with pytest.raises(PlanforgeError, match="another --version"):
        serve(release)
    (model / "config.pbtxt").write_text("max_batch_size: 4")
    with pytest.raises(PlanforgeError, match="not planforge's"):
        serve(release, version=3)

"""The model repository, read back with Triton's own schema."""

import json
import shutil

import numpy as np
import pytest
from google.protobuf import text_format

from planforge.errors import PlanforgeError
from planforge.io import digests
from planforge.release.triton.protobuf_schema import model_config
from planforge.release.triton.repository import add_model
from planforge.runtime.verify import verify
from support import graphs
from support.manifests import relabel, tuned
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


def serve(release, settings="", name=None, version=1, **kind):
    (release.parent / "own.pbtxt").write_text(settings, encoding="utf-8")
    notes, own = [], release.parent / "own.pbtxt"
    models = release.parent / "models"
    model = add_model(release, models, name, version, own, None, notes.append, **kind)
    return read(model), notes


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
        ({"settings": "max_batch_size: 0 dynamic_batching {}"}, "above 0"),
        ({"settings": "optimization { cuda { graphs: true } }", "loader": True}, "does not apply"),
        ({"settings": "sequence_batching {}", "loader": True}, "does not apply"),
        ({"raw": True}, "holds no preprocessing.*Leave out --raw"),
    ],
)
def test_settings_that_cannot_work_write_nothing(release, arguments, message):
    with pytest.raises(PlanforgeError, match=message):
        serve(release, **arguments)
    assert not (release.parent / "models").exists()


def test_what_no_backend_of_tritons_can_run_goes_through_the_loader(release):
    relabel(release, "tensorrt", "8.6.1", {"strip_weights": "on"})
    with pytest.raises(PlanforgeError, match=r"unfilled\. Add --loader"):
        serve(release)
    config, _ = serve(release, loader=True)
    assert (config.backend, tensors(config.input)[IDS]) == ("python", ("TYPE_INT64", [-1]))
    [group] = config.instance_group
    assert (group.kind, list(group.profile)) == (group.KIND_GPU, [])
    assert verify(release.parent / "models/main/1/release") == verify(release)
    assert serve(relabel(release, "tensorrt_rtx"), name="rtx")[0].backend == "python"


@pytest.mark.parametrize(
    ("backend", "loader"), [("ort_cpu", False), ("tensorrt", False), ("tensorrt", True)]
)
def test_the_tuned_batch_and_streams_reach_the_config(release, backend, loader):
    def served(name, settings=""):
        config, _ = serve(release, settings, name, loader=loader)
        delay = config.dynamic_batching.max_queue_delay_microseconds
        delay = delay if config.HasField("dynamic_batching") else None
        return config.max_batch_size, config.instance_group[0].count, delay

    relabel(release, backend, serving=tuned(12, 3, p99_ms=6))
    assert served("free") == (12, 3, 2000)
    relabel(release, backend, serving=tuned(12, 3, p99_ms=6, p99_limit_ms=7))
    assert served("limited") == (12, 3, 500)
    assert served("own", "max_batch_size: 4 dynamic_batching {} instance_group {}") == (4, 3, 0)
    from_windows = "\ufeffmax_batch_size: 0\r\ninstance_group { count: 1 }"
    assert served("unbatched", from_windows) == (0, 1, None)


@pytest.mark.parametrize("loader", [False, True])
def test_rows_that_may_affect_each_other_are_batched_only_on_request(release, loader):
    relabel(release, "tensorrt", serving=tuned(12, 3), gates=[])
    config, notes = serve(release, loader=loader)
    assert not config.HasField("dynamic_batching")
    [note] = [note for note in notes if "not batched together" in note]
    assert ("--disable-auto-complete-config" in note) != loader
    config, _ = serve(release, "dynamic_batching {}", version=2, loader=loader)
    assert config.HasField("dynamic_batching")


def test_requests_are_not_joined_into_a_batch_between_two_profiles(release):
    profiles = [profile("many", (16, 16, 32), (8, 8, 8)), profile("few", (1, 4, 8), (8, 8, 8))]
    relabel(release, "tensorrt", profiles=profiles, serving=tuned(32, 1))
    config, notes = serve(release)
    assert not config.HasField("dynamic_batching") and "fit no profile" in "".join(notes)
    assert serve(release, "max_batch_size: 8", version=2)[0].HasField("dynamic_batching")


def test_the_classes_that_written_repositories_import_keep_their_names():
    from planforge.runtime.triton_models import RELEASE_FOLDER, RawModel, TensorModel

    assert RELEASE_FOLDER == "release"
    assert all(callable(model().execute) for model in (RawModel, TensorModel))


def test_a_version_that_the_new_config_would_break_is_named(release):
    serve(release)
    assert "another kind" not in "".join(serve(release, version=2)[1])
    notes = serve(release, version=3, loader=True)[1]
    assert [note[:9] for note in notes if "another kind" in note] == ["Version 1", "Version 2"]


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

"""Model repositories in a real Triton server, called through Triton's own client."""

import io
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import soundfile
from PIL import Image

import planforge
from planforge.release.triton.repository import add_model
from support import drawn_shapes, encoders, graphs, raw_models, triton_server
from support.manifests import relabel, tuned
from support.projects import Project, command
from support.raw_models import TEXTS
from support.triton_server import column

pytestmark = pytest.mark.extended

STORED = Path(__file__).parents[1] / "compatibility/stored"
PACKED = "space.knobs.pack_tokens=on"
ONE_TRIAL = "tune.budget.trials=1"
# Long enough that requests meet on a busy machine.
PATIENT = "dynamic_batching { max_queue_delay_microseconds: 200000 }"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return triton_server.install(tmp_path_factory.mktemp("triton"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(installed, models):
    with triton_server.serving(installed, models) as running:
        yield running


@pytest.fixture(scope="module")
def serve(server, models, tmp_path_factory):
    def add(release, name, settings=PATIENT, **kind):
        (own := tmp_path_factory.mktemp(name) / "own.pbtxt").write_text(settings)
        add_model(release, models, name, 1, own, None, print, **kind)
        server.client.load_model(name)
        return server.client.get_model_config(name)

    return add


def text_release(folder, head, labels=()):
    config = {"architectures": ["XForSequenceClassification"], "id2label": dict(enumerate(labels))}
    model = encoders.encoder(head=head)
    if labels:
        model.graph.node.append(onnx.helper.make_node("Identity", ["y"], ["logits"]))
        model.graph.output[0].name = "logits"
    raw_models.save_folder(folder / "model", model, {"config.json": config} if labels else {})
    (folder / "texts.txt").write_text("\n".join(TEXTS))
    overrides = [PACKED, ONE_TRIAL, "data.tokenizer.max_length=24"]
    overrides += ["profile.main.dims.N={min:1,opt:4,max:8}"]
    return Project(folder, folder / "model", folder / "texts.txt", overrides).build().release


@pytest.fixture(scope="module")
def by_token(tmp_path_factory, serve):
    release = text_release(tmp_path_factory.mktemp("tokens"), "tokens")
    serve(release, "tokens", PATIENT + "instance_group { count: 2 }")
    return release


def assert_as_predicted(server, model, release, requests, outcomes):
    """Triton gives a row of one value a dimension of its own."""
    declared = {o["name"]: o["shape"] for o in server.client.get_model_metadata(model)["outputs"]}
    with planforge.load(release) as engine:
        for items, found in zip(requests, outcomes, strict=True):
            expected = engine.predict(items)
            assert isinstance(found, dict), found
            assert found.keys() == expected.keys() == declared.keys()
            for name, array in expected.items():
                array = array[:, None] if array.ndim == 1 else array
                assert found[name].shape == array.shape
                assert all(d in (-1, n) for d, n in zip(declared[name], array.shape, strict=True))
                if array.dtype.kind == "U":
                    assert (np.char.encode(array) == found[name].astype(bytes)).all()
                else:
                    np.testing.assert_allclose(found[name], array, atol=2e-5)


def test_requests_of_any_length_share_batches_and_get_the_models_answers(server, by_token):
    sides, model = ("right", "left"), encoders.encoder(head="tokens")
    feeds = [encoders.texts(1 + n % 3, 2 + n % 23, n, sides[n % 2]) for n in range(150)]
    for feed, found in zip(feeds, server.ask("tokens", feeds), strict=True):
        encoders.assert_close(found["y"], graphs.run(model, feed)["y"], feed)
    before, unlike = server.executions("tokens"), [encoders.texts(1, n) for n in range(2, 18)]
    server.ask("tokens", unlike)
    assert server.executions("tokens") - before <= len(unlike) / 2


def test_a_bad_request_fails_alone(server, by_token):
    good, model = encoders.texts(1, 6), encoders.encoder(head="tokens")
    bad = {
        "out of data bounds": good | {"input_ids": good["input_ids"] + 999},
        "other than 0 and 1": good | {"attention_mask": good["attention_mask"] * 2},
        "must be equal": good | {"attention_mask": good["attention_mask"][:, :4]},
        "no profile fits": encoders.texts(1, 60),
        "byte size mismatch": {name: array[:0] for name, array in good.items()},
    }
    for message, wrong in bad.items():
        feeds = [encoders.texts(1, 3 + n) for n in range(7)]
        before = server.executions("tokens")
        outcomes = server.ask("tokens", [*feeds[:3], wrong, *feeds[3:]])
        assert server.executions("tokens") - before <= 3
        error = outcomes.pop(3)
        assert error.status() == "400" and message in error.message()
        for feed, found in zip(feeds, outcomes, strict=True):
            encoders.assert_close(found["y"], graphs.run(model, feed)["y"], feed)


def test_the_server_listens_only_on_this_machine(server, by_token):
    family = server.process, *server.process.children(recursive=True)
    sockets = [one for process in family for one in process.net_connections()]
    assert {f"{one.laddr.ip}:{one.laddr.port}" for one in sockets} == {server.url}


@pytest.fixture(scope="module")
def narrowed(tmp_path_factory):
    overrides = ["release.interface=loader", "space.knobs.narrow_inputs=on", ONE_TRIAL]
    overrides += ["tune=serving", "tune.objective.inputs=host"]
    return Project(tmp_path_factory.mktemp("narrowed"), overrides=overrides).build()


def test_fp32_requests_reach_an_fp16_engine_at_its_tuned_batch_and_streams(server, serve, narrowed):
    config, serving = serve(narrowed.release, "narrowed"), narrowed.manifest["serving"]
    assert narrowed.manifest["engine_dtypes"]["x"] == "float16"
    assert config["max_batch_size"] == serving["batch"]
    assert config["instance_group"][0]["count"] == serving["streams"]
    feeds = [{"x": graphs.normal(1, 16, seed=n)} for n in range(64)]
    outcomes = server.ask("narrowed", [*feeds[:9], {"x": feeds[0]["x"] * 1e6}, *feeds[9:]])
    assert "beyond 65504" in outcomes.pop(9).message()
    for feed, found in zip(feeds, outcomes, strict=True):
        rounded = {"x": feed["x"].astype(np.float16).astype(np.float32)}
        np.testing.assert_allclose(found["y"], graphs.run(graphs.mlp(), rounded)["y"], atol=2e-5)
    assert server.executions("narrowed") <= len(feeds) / 2


def test_one_value_for_each_row_goes_in_and_comes_out(server, serve, tmp_path):
    model = graphs.model(
        """g (float[N,4] x, float[N] t) => (float[N] y) {
            top = ReduceMax<axes=[1], keepdims=0>(x)
            y = Add(top, t)
        }"""
    )
    data = {"x": graphs.normal(30, 4), "t": graphs.normal(30, seed=1)}
    serve(Project(tmp_path, model, data, [ONE_TRIAL]).build().release, "flat", loader=True)
    feeds = [{"x": graphs.normal(n, 4), "t": graphs.normal(n, 1, seed=n)} for n in (1, 0, 2, 3)]
    outcomes = server.ask("flat", feeds)
    assert outcomes.pop(1).status() == "400"
    for feed, found in zip([feeds[0], *feeds[2:]], outcomes, strict=True):
        assert found["y"].tolist() == (feed["x"].max(1, keepdims=True) + feed["t"]).tolist()


_FAILING_GPU = """
from planforge.backends.protocol import DeviceFault
from planforge.runtime import engine

def run(self, feed, real=engine.Engine.run):
    assert len(self._pool._all) == 1, "it opened streams that it cannot use"
    if (feed["x"] == 7).all():
        raise DeviceFault("CUDA reported an illegal address.")
    return {"y": 1 / 0} if (feed["x"] == 0).all() else real(self, feed)

engine.Engine.run = run
"""


def test_a_bug_fails_one_request_and_a_failed_gpu_all_until_the_next_load(
    server, models, narrowed, tmp_path
):
    release = shutil.copytree(narrowed.release, tmp_path / "release")
    relabel(release, "ort_cpu", ort.__version__, serving=tuned(4, 3), route={"narrow_inputs": "on"})
    (own := tmp_path / "own.pbtxt").write_text("instance_group { count: 1 }")
    script = add_model(release, models, "failing", 1, own, None, print) / "1/model.py"
    script.write_text(script.read_text() + _FAILING_GPU)

    def status(value):
        [found] = server.ask("failing", [{"x": np.full((1, 16), value, np.float32)}])
        return "200" if isinstance(found, dict) else found.status()

    server.client.load_model("failing")
    assert [status(value) for value in (1, 0, 1, 7, 1)] == ["200", "500", "200", "503", "503"]
    server.client.unload_model("failing")
    server.client.load_model("failing")
    assert status(1) == "200"


def test_raw_texts_get_no_padding_from_other_requests(server, serve, by_token):
    serve(by_token, "raw_tokens", raw=True)
    requests = [TEXTS[n : n + 1 + n % 3] for n in range(30)]
    outcomes = server.ask("raw_tokens", [{"text": column(texts)} for texts in requests])
    assert_as_predicted(server, "raw_tokens", by_token, requests, outcomes)
    assert server.executions("raw_tokens") <= len(requests) / 2


def test_raw_texts_and_pairs_get_labels(server, models, tmp_path):
    release = text_release(tmp_path, "first", [f"é{n}" for n in range(encoders.WIDTH)])
    (tmp_path / "own.pbtxt").write_text(f"max_batch_size: 20 {PATIENT}")
    options = ("--raw", "--name", "labels", "--config", "own.pbtxt")
    command(tmp_path, "planforge", "triton", release, models, *options)
    server.client.load_model("labels")
    singles = [TEXTS[:20], *([text] for text in TEXTS)]  # more than the engine's largest batch
    pairs = [[(TEXTS[n], TEXTS[n + 1]), ("café", TEXTS[n])] for n in range(20)]
    feeds = [{"text": column(texts)} for texts in singles]
    for firsts, seconds in (zip(*own, strict=True) for own in pairs):
        feeds.append({"text": column(firsts), "text_pair": column(seconds)})
    bad = {
        "not UTF-8": {"text": column(["good", "café".encode("latin-1")])},
        "'text' is missing": {"text_pair": column(["good"])},
        "expected 1 string": {"text": column([])},
    }
    outcomes = server.ask("labels", [*feeds[:5], *bad.values(), *feeds[5:]])
    for message in bad:
        assert message in outcomes.pop(5).message()
    assert outcomes[0]["label"][0, 0].decode().startswith("é")
    assert_as_predicted(server, "labels", release, singles + pairs, outcomes)


def test_raw_images_are_files_and_never_paths(server, serve, tmp_path):
    model = raw_models.yolo([[9, 9, 8, 8, 0.9, 0.1], [20, 20, 6, 9, 0.1, 0.8], *[[0] * 6] * 19])
    model.graph.node[-1].output[0] = "fixed"  # and in a black image it finds nothing
    model.graph.node.append(onnx.helper.make_node("Sign", ["mean"], ["is_lit"]))
    model.graph.node.append(onnx.helper.make_node("Mul", ["fixed", "is_lit"], ["y"]))
    drawn = drawn_shapes.save_samples(tmp_path / "shapes", 8) / "images"
    images = drawn.rename(tmp_path / "unlabelled")
    release = Project(tmp_path / "p", model, images, [ONE_TRIAL]).build().release
    serve(release, "images", raw=True)
    paths, sliver, black = sorted(images.iterdir()), io.BytesIO(), io.BytesIO()
    Image.new("RGB", (32, 32)).save(black, "PNG")
    Image.new("L", (50, 7)).save(sliver, "JPEG")
    files = [sliver.getvalue(), black.getvalue(), black.getvalue()]
    files += [path.read_bytes() for path in paths]
    requests = [files[n : n + 1 + n % 2] for n in range(len(files))] * 4
    wrong = [[str(paths[0])], [files[3][:60]], [b""]]
    outcomes = server.ask("images", [{"image": column(own)} for own in wrong + requests])
    assert all("item 0: the image cannot be read" in error.message() for error in outcomes[:3])
    assert [found["count"].tolist() for found in outcomes[3:6]] == [[[2]], [[0], [0]], [[0]]]
    assert_as_predicted(server, "images", release, requests, outcomes[3:])


def test_raw_audio(server, serve, tmp_path):
    model = graphs.model(
        "g (float[N,T] wave) => (float[N,1] y) { y = ReduceL2<axes=[1]>(wave) }",
    )
    (clips := tmp_path / "clips").mkdir()
    for n in range(8):
        soundfile.write(clips / f"{n}.wav", graphs.normal(800 + 99 * n, seed=n, scale=0.1), 16000)
    release = Project(tmp_path / "p", model, clips, [ONE_TRIAL]).build().release
    serve(release, "audio", "max_batch_size: 4", raw=True)
    requests = [[path.read_bytes()] for path in clips.iterdir()]
    outcomes = server.ask("audio", [{"audio": column(own)} for own in requests])
    assert_as_predicted(server, "audio", release, requests, outcomes)


def test_a_stored_release_is_served_without_batching(server, serve):
    serve(STORED / "v2/packed", "stored", "max_batch_size: 0")
    feed = encoders.texts(6, 12, side="left")
    [found] = server.ask("stored", [feed])
    encoders.assert_close(found["y"], graphs.run(encoders.encoder("offset"), feed)["y"], feed)


def test_a_backend_that_would_misread_arrays_does_not_load(installed, tmp_path):
    add_model(STORED / "v2/packed", tmp_path, "main", 1, None, None, print)
    with (
        triton_server.serving(installed, tmp_path, old_numpy=False) as server,
        pytest.raises(Exception, match="Install 'numpy<2'"),
    ):
        server.client.load_model("main")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    model = graphs.model(
        """g (float[N,16] x) => (float[N,16] y, float[N] top) {
            y = Relu(x)
            top = ReduceMax<axes=[1], keepdims=0>(x)
        }"""
    )
    return Project(tmp_path_factory.mktemp("plain"), model, None, [ONE_TRIAL]).build().release


@pytest.mark.parametrize("backend", ["ort_cpu", "ort_cuda", "tensorrt"])
def test_the_servers_core_takes_the_configs_of_its_other_backends(
    server, models, plain, tmp_path, backend
):
    """A stand-in runs the engine, so no option of those backends is tried."""
    options = {"threads": "1"} if backend == "ort_cpu" else {"cuda_graph": "on", "tf32": "off"}
    release = shutil.copytree(plain, tmp_path / "release")
    relabel(release, backend, options=options, serving=tuned(4, 2, p99_ms=400))
    config = add_model(release, models, backend, 1, None, None, print) / "config.pbtxt"
    if backend != "ort_cpu":
        with pytest.raises(Exception, match="KIND_GPU but no GPUs are available"):
            server.client.load_model(backend)
        config.write_text(config.read_text().replace("KIND_GPU", "KIND_CPU"))
    server.client.load_model(backend)
    loaded = server.client.get_model_config(backend)
    assert (loaded["max_batch_size"], loaded["instance_group"][0]["count"]) == (4, 2)
    feeds = [{"x": graphs.normal(1, 16, seed=n)} for n in range(16)]
    for feed, found in zip(feeds, server.ask(backend, feeds), strict=True):
        assert found["y"].tolist() == feed["x"].clip(0).tolist()
        assert found["top"].tolist() == [[feed["x"].max()]]
    assert server.executions(backend) <= len(feeds) / 2

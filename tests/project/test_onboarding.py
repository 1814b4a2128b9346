"""What `init` reads from a model's files. The hub is a server of the test's own."""

import http.server
import json
import threading

import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import save_file

import planforge
from planforge import hub
from planforge.config.overrides import parse_overrides
from planforge.errors import PlanforgeError
from planforge.io import records
from planforge.project.onboarding import hub_overrides, image_steps, model_files, sentence_modules
from planforge.sources import appending
from planforge.sources.settings import ModelSettings
from support import graphs, raw_models
from support.projects import Project

COMMIT = "c" * 40


def conf(project, group):
    name = "default.yaml" if group == "gate" else "own.yaml"
    return project.read(f"conf/{group}/{name}")


def started(tmp_path, model, files):
    folder = raw_models.save_folder(tmp_path / "model", model, files)
    (tmp_path / "texts.txt").write_text("\n".join(raw_models.TEXTS))
    return Project(tmp_path, folder, tmp_path / "texts.txt")


def test_a_folder_gives_the_task_the_names_and_the_longest_length(tmp_path):
    tags = ["O", "B-${x}", "I-${x}"]
    config = {"architectures": ["XForTokenClassification"], "id2label": dict(enumerate(tags))}
    files = {"config.json": config | {"max_position_embeddings": 514}}
    project = started(tmp_path, raw_models.text_encoder("logits", 3), files).build(["compose"])
    assert conf(project, "model") == {"path": "model/model.onnx"}
    assert conf(project, "data")["tokenizer"] == {"path": "model/tokenizer.json", "max_length": 512}
    assert conf(project, "profile")["main"]["dims"]["N"]["max"] == 8
    composed = json.loads((tmp_path / "build/_config/tune/main.json").read_text())
    assert composed["gate"]["checks"]["entities"]["names"] == tags


def test_the_names_of_classes_need_no_architecture(tmp_path):
    model, names = raw_models.text_encoder("logits", 2), {"1": "dog", "0": "cat"}
    project = started(tmp_path / "good", model, {"config.json": {"id2label": names}})
    assert conf(project, "data")["classes"] == ["cat", "dog"]
    for index, wrong in enumerate([["cat", "dog"], {"cat": 0}]):
        with pytest.raises(PlanforgeError, match=r"id2label .* each class's number"):
            started(tmp_path / str(index), model, {"config.json": {"id2label": wrong}})


def test_questions_keep_their_contexts(tmp_path):
    model = graphs.model(
        """g (int64[N,T] input_ids) => (float[N,T] start_logits, float[N,T] end_logits) {
            start_logits = Cast<to=1>(input_ids)
            end_logits = Neg(start_logits)
        }"""
    )
    (tmp_path / "squad.csv").write_text("question,context\ngood,bad film\n")
    folder = raw_models.save_folder(tmp_path / "model", model)
    project = Project(tmp_path, folder / "model.onnx", False, ["data.path=squad.csv"])
    assert list(conf(project, "gate")["checks"]) == ["answers"]
    assert conf(project, "profile")["main"]["dims"]["T"]["opt"] == 4


def test_a_model_that_generates_is_refused(tmp_path):
    config = {"architectures": ["XForConditionalGeneration"], "is_encoder_decoder": True}
    with pytest.raises(PlanforgeError, match=r"in a loop.*model\.encoder=true"):
        started(tmp_path, raw_models.text_encoder(), {"config.json": config})


@pytest.mark.parametrize("opset", [11, 18])
def test_pooling_is_that_of_sentence_transformers(tmp_path, opset):
    keys = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "lasttoken")
    files = raw_models.sentence_modules("Dense", **{f"pooling_mode_{key}": True for key in keys})
    files["2_Dense/config.json"] = {"activation_function": "torch.nn.modules.activation.Tanh"}
    proto = raw_models.text_encoder(opset=opset)
    folder = raw_models.save_folder(tmp_path / "m", proto, files)
    weight, bias = graphs.normal(4, 80, scale=0.1), graphs.normal(4)
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    embedding = sentence_modules.embedding(model_files.find(str(folder), None), str)
    settings = records.parse(ModelSettings, {"embedding": embedding})
    model = appending.append(settings, tmp_path.joinpath, ir.from_proto(proto))
    ids = np.array([[3, 4, 5, 0], [6, 5, 4, 3]])
    found = graphs.run(ir.to_proto(model), {"input_ids": ids, "attention_mask": ids.clip(0, 1)})
    for row, vector in zip(ids, found["sentence_embedding"], strict=True):
        own = raw_models.TABLE[row[row > 0]]
        parts = own[0], own.max(0), own.mean(0), own.sum(0) / np.sqrt(len(own)), own[-1]
        np.testing.assert_allclose(vector, np.tanh(weight @ np.hstack(parts) + bias), atol=1e-5)


def test_a_module_that_cannot_be_kept_is_never_dropped(tmp_path):
    with pytest.raises(PlanforgeError, match="Pooling, LayerNorm"):
        started(tmp_path, raw_models.text_encoder(), raw_models.sentence_modules("LayerNorm"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("2_Dense/config.json", {"use_residual": True}, "the Dense module"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "the Dense module"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {}}}, "processing_kwargs"),
    ],
)
def test_a_setting_that_cannot_be_kept_is_never_dropped(tmp_path, name, content, message):
    files = raw_models.sentence_modules(*["Dense"] * ("Dense" in name)) | {name: content}
    with pytest.raises(PlanforgeError, match=message):
        started(tmp_path, raw_models.text_encoder(), files)


def test_texts_and_vectors_are_cut_as_the_files_say(tmp_path, capsys):
    prompts = {"prompts": {"query": "film "}, "truncate_dim": 5}
    files = raw_models.sentence_modules("Normalize") | {
        "config_sentence_transformers.json": prompts,
        "tokenizer_config.json": {"truncation_side": "left"},
    }
    files["sentence_roberta_config.json"] = files.pop("sentence_bert_config.json")
    project = started(tmp_path, raw_models.text_encoder(), files).build()
    assert "'film ' for query" in capsys.readouterr().out
    [row] = raw_models.rows_of("bad")
    with planforge.load(project.release) as engine:
        [found] = engine.predict(["good " * 12 + "bad " * 12])["sentence_embedding"]
    np.testing.assert_allclose(found, row[:5] / np.linalg.norm(row), atol=1e-6)


def test_pooling_that_the_user_names_gets_the_gate(tmp_path):
    folder = raw_models.save_folder(tmp_path / "model", raw_models.text_encoder())
    (texts := tmp_path / "texts.txt").write_text("\n".join(raw_models.TEXTS))
    project = Project(tmp_path, folder, texts, ["model.embedding={pooling:[mean],normalize:true}"])
    assert conf(project, "gate")["checks"]["embedding"]["output"] == "sentence_embedding"


def test_a_reranker_keeps_its_activation(tmp_path):
    files = {"config_sentence_transformers.json": {"activation_fn": "torch.nn.Identity"}}
    folder = raw_models.save_folder(tmp_path / "m", raw_models.text_encoder(), files)
    assert sentence_modules.activation(model_files.find(str(folder), None), {}) == "none"


def test_a_processor_saved_in_one_file_is_read(tmp_path):
    sound = {"sampling_rate": 8000, "do_normalize": True}
    model = graphs.model("g (float[N,T] wave) => (float[N,T] y) { y = Neg(wave) }")
    files = {"processor_config.json": {"feature_extractor": sound}}
    project = Project(tmp_path, raw_models.save_folder(tmp_path / "m", model, files), False)
    assert conf(project, "data")["audio"] == {"rate": 8000, "normalize": True}


def test_timm_crops_as_its_config_says():
    config = {"input_size": [3, 224, 224], "crop_pct": 0.95, "mean": [0.5], "std": [0.5]}
    assert image_steps.of_timm(config)["resize"] == 235


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        content = {"id": "acme/tagger", "sha": COMMIT, "siblings": [{"rfilename": "a.onnx"}]}
        missing = "RevisionNotFound" if "/revision/v9" in self.path else None
        missing = missing if "acme/tagger" in self.path else "RepoNotFound"
        self.send_response(404 if missing else 200)
        self.send_header("X-Error-Code", missing or "")
        self.end_headers()
        self.wfile.write(json.dumps({} if missing else content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def own_hub(monkeypatch, tmp_path):
    import huggingface_hub

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_branch_becomes_its_commit(own_hub, tmp_path):
    for name in ("acme/tagger/a.onnx@main", "https://hub.example/acme/tagger/blob/main/a.onnx"):
        files = model_files.find(name, None)
        assert (files.commit.revision, files.named_onnx) == (COMMIT, "a.onnx")
    given = parse_overrides(["model.repo=acme/tagger", "model.revision=main"])
    files, left = hub_overrides.settle(None, given, tmp_path)
    assert (files.commit.revision, left.values) == (COMMIT, ())
    given = parse_overrides(["model=vit", "model.repo=acme/tagger", f"data.path={tmp_path}/x"])
    left = dict(hub_overrides.settle(None, given, tmp_path)[1].values)
    assert (left["model", "revision"], left["data", "path"]) == (COMMIT, "x")
    given = parse_overrides(["model.path=other.onnx", "model.repo=null"])
    assert (("model", "embedding"), None) in hub_overrides.settle(None, given, tmp_path)[1].values


def test_each_failure_of_the_hub_has_its_own_message(own_hub, tmp_path):
    for name, message in (
        ("acme/tager", "no repository acme/tager"),
        ("acme/tagger/b.onnx", "has no file b.onnx"),
        ("acme/tagger@v9", "no branch, tag or commit v9"),
    ):
        with pytest.raises(PlanforgeError, match=message):
            model_files.find(name, None)
    own_hub.shutdown()
    own_hub.server_close()
    with pytest.raises(PlanforgeError, match="hub cannot be reached"):
        hub.resolve("acme/tagger", None)
    (snapshot := tmp_path / "models--acme--tagger/snapshots" / COMMIT).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    assert hub.resolve("acme/tagger", COMMIT).files == ("config.json",)

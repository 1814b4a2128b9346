"""From a hub name to predictions, which must be those of the model's own library.

Where an answer needs no sense, two layers of the model stand for it, as they export much faster.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import planforge
from planforge.cli.predicting import predict_and_print
from planforge.errors import PlanforgeError
from support import drawn_shapes
from support.projects import Project, command

pytestmark = pytest.mark.extended
TEXTS = (Path(__file__).parents[2] / "examples/sentences.txt").read_text().splitlines()[:9]
CUT = {"num_hidden_layers": 2}
SMALL_BATCHES = ("profile.main.dims.batch.opt=2", "profile.main.dims.batch.max=2")
SHORT_TEXTS = (*SMALL_BATCHES, "profile.main.dims.sequence.max=64")


@pytest.fixture
def transformers():
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        yield pytest.importorskip("transformers")


def released(tmp_path, name, data, *overrides, **arguments):
    if isinstance(data, list):
        (tmp_path / "texts.txt").write_text("\n".join(data))
        data = tmp_path / "texts.txt"
    overrides += tuple(f"model.args.{key}={value}" for key, value in arguments.items())
    return Project(tmp_path / "project", name, data, ("tune.budget.trials=1", *overrides)).build()


def predicted(project, items):
    with planforge.load(project.release) as engine:
        return engine.predict(items)


def printed(project, capsys, *inputs):
    capsys.readouterr()
    predict_and_print(project.release, list(map(str, inputs)), None, None, 0)
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def tasks(project):
    return {gate["check"] for gate in project.manifest["gates"]} - {
        "drift",
        "median_drift",
        "row_leak",
    }


def pictures(tmp_path):
    folder = drawn_shapes.save_samples(tmp_path / "shapes", 6) / "images"
    return folder.rename(tmp_path / "pictures"), sorted((tmp_path / "pictures").iterdir())[:3]


def test_sentence_embeddings(tmp_path, transformers):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["Ünïcode 東京!", *TEXTS[:3], ""]
    project = released(tmp_path, name, TEXTS, *SHORT_TEXTS, **CUT)
    feed = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    tokens = transformers.AutoModel.from_pretrained(name, **CUT)(**feed).last_hidden_state
    sums = (tokens * feed.attention_mask[..., None]).sum(1).numpy()
    wanted = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    np.testing.assert_allclose(predicted(project, texts)["sentence_embedding"], wanted, atol=1e-5)
    assert tasks(project) == {"embedding"}


def test_reranking(tmp_path, transformers):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [(query, text) for query in TEXTS[:2] for text in TEXTS[:7]]
    project = released(tmp_path, name, list(map("\t".join, pairs)), *SHORT_TEXTS, **CUT)
    feed = transformers.AutoTokenizer.from_pretrained(name)(
        pairs, padding=True, return_tensors="pt"
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **CUT)
    wanted = model(**feed).logits[:, 0]
    np.testing.assert_allclose(predicted(project, pairs)["score"], wanted, atol=1e-4)
    assert tasks(project) == {"scores"}


def test_named_entities(tmp_path, transformers, capsys):
    name, text = "dslim/bert-base-NER", "Wolfgang Przybylski left Siemens for New York."
    project = released(tmp_path, name, [f"Anna said: {t}" for t in TEXTS], *SHORT_TEXTS)
    tagger = transformers.pipeline("ner", name, aggregation_strategy="first")
    wanted = [(one["entity_group"], one["start"], one["end"]) for one in tagger(text)]
    [_, line] = printed(project, capsys, "Hi.", text)
    assert [(one["label"], one["start"], one["end"]) for one in line["entities"]] == wanted
    assert len(wanted) == 3
    logits = tagger.model(**tagger.tokenizer(text, return_tensors="pt")).logits
    np.testing.assert_allclose(predicted(project, [text])["logits"], logits, atol=1e-3)
    assert tasks(project) == {"entities"}


def saved_bert(folder, transformers, **changes):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
    transformers.BertModel(transformers.BertConfig(**sizes, **CUT)).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["BertForOwnHead"]}, "has no class BertForOwnHead"),
        ({"architectures": ["BertForSequenceClassification"]}, "logits would come from random"),
        ({"num_hidden_layers": 3}, "last_hidden_state would come from random"),
    ],
)
def test_a_model_that_loads_as_another_is_refused(tmp_path, transformers, changes, message):
    with pytest.raises(PlanforgeError, match=message):
        Project(tmp_path / "p", saved_bert(tmp_path / "m", transformers, **changes), False)


def test_a_tokenizer_keeps_its_added_tokens_and_gives_no_types_that_it_hides(
    tmp_path, transformers
):
    from tokenizers import Tokenizer

    folder = saved_bert(tmp_path / "m", transformers)
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    (folder / "added_tokens.json").write_text('{"covid": 6}')
    (folder / "tokenizer_config.json").write_text('{"model_input_names": ["input_ids"]}')
    Project(tmp_path / "p", folder, False)
    found = Tokenizer.from_file(str(tmp_path / "p/tokenizer.json")).encode("a", "covid")
    assert (found.ids, found.type_ids) == ([2, 5, 3, 6, 3], [0] * 5)


def test_image_embeddings(tmp_path, transformers):
    name, (folder, files) = "facebook/dinov2-small", pictures(tmp_path)
    project = released(tmp_path, name, folder, *SMALL_BATCHES, **CUT)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    feed = processor(list(map(Image.open, files)), return_tensors="pt")
    wanted = transformers.AutoModel.from_pretrained(name, **CUT)(**feed).pooler_output
    np.testing.assert_allclose(predicted(project, files)["pooler_output"], wanted, atol=0.02)
    assert project.manifest["inputs"][0]["shape"][2:] == [224, 224]


def test_a_timm_name(tmp_path, transformers):
    timm, (folder, files) = pytest.importorskip("timm"), pictures(tmp_path)
    project = released(tmp_path, "resnet18.a1_in1k", folder, *SMALL_BATCHES)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    wanted = [model(prepare(Image.open(file))[None])[0] for file in files]
    np.testing.assert_allclose(predicted(project, files)["logits"], wanted, atol=0.05)
    assert tasks(project) == {"classification"}


def test_the_encoder_of_a_model_that_generates(tmp_path, transformers):
    name = "google-t5/t5-small"
    project = released(tmp_path, name, TEXTS, "model.encoder=true", *SHORT_TEXTS, num_layers=1)
    gate = project.read("conf/gate/default.yaml")
    assert gate["checks"]["embedding"]["pooling"] == "none"
    feed = transformers.AutoTokenizer.from_pretrained(name)(TEXTS[0], return_tensors="pt")
    wanted = transformers.T5EncoderModel.from_pretrained(name, num_layers=1)(**feed)[0]
    np.testing.assert_allclose(
        predicted(project, TEXTS[:1])["last_hidden_state"], wanted, atol=1e-4
    )


def test_detection(tmp_path, transformers):
    name, (folder, files) = "facebook/detr-resnet-50", pictures(tmp_path)
    pytest.importorskip("timm")  # for its backbone
    smaller = ("data.image.resize=192", "data.image.longest=240", *SMALL_BATCHES)
    project = released(
        tmp_path, name, folder, *smaller, "gate.checks.detection.detection.threshold=0.05"
    )
    size = {"shortest_edge": 192, "longest_edge": 240}
    processor = transformers.AutoImageProcessor.from_pretrained(name, size=size)
    model, found = (
        transformers.AutoModelForObjectDetection.from_pretrained(name),
        predicted(project, files),
    )
    for row, image in enumerate(map(Image.open, files)):
        outputs = model(**processor(image, return_tensors="pt"))
        [wanted] = processor.post_process_object_detection(outputs, 0.05, [image.size[::-1]])
        order, count = wanted["scores"].argsort(descending=True), found["count"][row]
        assert found["labels"][row, :count].tolist() == wanted["labels"][order].tolist()
        inside = wanted["boxes"][order].numpy().clip(0, image.size * 2)
        np.testing.assert_allclose(found["boxes"][row, :count], inside, atol=0.5)
    assert found["count"].sum()


def test_speech(tmp_path, transformers):
    import soundfile

    name, flite = "facebook/wav2vec2-base-960h", shutil.which("flite") or pytest.skip("needs flite")
    for index, text in enumerate(TEXTS[:2] + TEXTS[3:6]):
        command(tmp_path, flite, "-voice", "slt", "-t", text, "-o", f"{index}.wav")
        with (tmp_path / "clips.tsv").open("a") as table:
            table.write("path\tsentence\n" * (not index) + f"{index}.wav\t{text}\n")
    project = released(
        tmp_path, name, tmp_path / "clips.tsv", "profile.main.dims.samples.max=80000", **CUT
    )
    wave, rate = soundfile.read(tmp_path / "0.wav")
    processor = transformers.AutoProcessor.from_pretrained(name)
    feed = processor(wave, sampling_rate=rate, return_tensors="pt")
    logits = transformers.AutoModelForCTC.from_pretrained(name, **CUT)(**feed).logits
    found = predicted(project, [tmp_path / "0.wav"])
    np.testing.assert_allclose(found["logits"], logits, atol=0.02)
    [heard] = processor.batch_decode(logits.argmax(-1))
    assert found["text"][0].split() == re.sub("<.*?>", "", heard).split()
    assert tasks(project) == {"wer"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("google-t5/t5-small", "in a loop.*model.encoder=true"),
        ("distilbert/distilgpt2", "in a loop.*no encoder"),
        ("Xenova/all-MiniLM-L6-v2/onnx/modl.onnx", "(?s)has no file.*did you mean onnx/model.onnx"),
    ],
)
def test_what_cannot_be_built_is_refused_by_init(tmp_path, name, message):
    with pytest.raises(PlanforgeError, match=message):
        Project(tmp_path, name, False)

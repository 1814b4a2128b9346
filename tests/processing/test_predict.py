import json
import multiprocessing
import shutil

import numpy as np
import pytest
import soundfile
from PIL import Image
from tokenizers import Tokenizer, models

import planforge
from planforge.cli.predicting import predict_and_print
from planforge.errors import PlanforgeError
from planforge.io import records
from planforge.processing.answers import READERS
from planforge.processing.description import Preparation, Processing, Reading, TextSteps
from planforge.processing.predictor import Predictor
from planforge.processing.settings import AudioSettings, ImageSettings
from planforge.shapes.profile import Profile, Range
from support import drawn_shapes, graphs, raw_models, reading
from support.projects import Project
from support.raw_models import TEXTS

TOKENS = reading.signature(input_ids=("N", "T"), attention_mask=("N", "T"))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedding")
    files = raw_models.sentence_modules("Normalize")
    raw_models.save_folder(folder / "model", raw_models.text_encoder(), files)
    (folder / "texts.txt").write_text("\n".join(TEXTS))
    overrides = ("tune.budget.trials=1", "profile.main.dims.N={min:2,opt:3,max:3}")
    return Project(folder, folder / "model", folder / "texts.txt", overrides).build()


def test_any_number_of_texts_keep_their_order(project):
    means = np.array([raw_models.rows_of(text).mean(0) for text in TEXTS])
    wanted = means / np.linalg.norm(means, axis=1, keepdims=True)
    with planforge.load(project.release) as engine:
        for count in (0, 1, 40):
            found = engine.predict(iter(TEXTS[:count]))["sentence_embedding"]
            np.testing.assert_allclose(found, wanted[:count], atol=1e-6)
        cut, long = engine.predict(["good " * 12, "good " * 12 + "bad " * 99])["sentence_embedding"]
        assert (cut == long).all()


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ("good", r"predict\(\[item\]\)"),
        (["good", None], "item 1 is of type NoneType, but the model takes texts"),
        (["\udc80"], "item 0 is not valid Unicode"),
    ],
)
def test_a_wrong_item_is_named(project, items, message):
    with planforge.load(project.release) as engine, pytest.raises(PlanforgeError, match=message):
        engine.predict(items)


def test_the_command_prints_a_line_for_each_input(project, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", ["\ufeffbad\r\n", "\n", "film\n"])
    predict_and_print(project.release, ["good", "-"], None, None, 0)
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["input"] for line in lines] == ["good", "bad", "film"]
    [row] = raw_models.rows_of("bad")
    np.testing.assert_allclose(lines[1]["sentence_embedding"], row / np.linalg.norm(row), atol=1e-6)


@pytest.mark.parametrize("name", ["tokenizer.json", "processing.json"])
def test_the_processing_is_under_the_hashes(project, tmp_path, name):
    release = shutil.copytree(project.release, tmp_path / "release")
    assert str(project.folder) not in (release / name).read_text()
    with planforge.load(release) as engine:
        (release / name).write_text("{}")
        assert engine.predict(["good"])["sentence_embedding"].shape == (1, 16)
    with pytest.raises(PlanforgeError, match=f"{name} has changed"):
        planforge.load(release)


def text_predictor(tmp_path, task=None, stacks=True, prefix="", profiles=((4, 8),), batch=None):
    both = ("input_ids", "attention_mask")
    processing = Processing(Preparation(TextSteps(99, prefix)), task, stacks, both[1], both, ("y",))
    reading.save_tokenizer(tmp_path / "tokenizer.json")
    records.write(tmp_path / "processing.json", processing)
    shapes = [Profile(str(p), dict.fromkeys(both, Range((1, 2), p, p))) for p in profiles]
    return Predictor({f.name: f.read_bytes() for f in tmp_path.iterdir()}, TOKENS, shapes, batch)


def test_batches_fit_the_profiles_and_rows_lose_their_padding(tmp_path):
    shapes = []

    def run(feed):
        shapes.append(feed["input_ids"].shape)
        return {"y": feed["input_ids"] + 100}

    texts = ["good " * 5, *["bad"] * 5, "film good"]
    found = text_predictor(tmp_path, profiles=((4, 2), (1, 5))).arrays(texts, run)
    assert shapes == [(4, 2), (2, 2), (1, 5)]
    assert found["y"][[0, 1, 6]].tolist() == [[103] * 5, [104, 0, 0, 0, 0], [105, 103, 0, 0, 0]]
    assert found["length"].tolist() == [5, 1, 1, 1, 1, 1, 2]
    shapes.clear()
    text_predictor(tmp_path, stacks=False).arrays(texts[:2], run)
    assert shapes == [(1, 2), (1, 5)]
    with pytest.raises(PlanforgeError, match="item 1 fits no profile"):
        text_predictor(tmp_path).arrays(["good", "good " * 9], run)


def test_no_call_is_larger_than_the_batch_that_the_release_was_tuned_for(tmp_path):
    sizes = []

    def run(feed):
        sizes.append(len(feed["input_ids"]))
        return {"y": feed["input_ids"]}

    text_predictor(tmp_path, batch=3).arrays(["good"] * 7, run)
    assert sizes == [3, 3, 1]


def test_texts_that_are_tokenized_together_come_out_as_each_alone(tmp_path):
    def ids(texts):
        return predictor.arrays(texts, lambda feed: {"y": feed["input_ids"]})["y"].tolist()

    predictor, texts = text_predictor(tmp_path, prefix="film "), ["good bad film", ("bad", "good")]
    assert ids(texts * 150) == [*ids(texts[:1]), *ids(texts[1:])] * 150
    for bad, cause in (("\ud800", "is not valid Unicode"), (5, "is of type int")):
        with pytest.raises(PlanforgeError, match=f"item 300 {cause}"):
            ids([*texts * 150, bad, "good"])


def test_a_forked_child_tokenizes_without_its_parents_threads(tmp_path, monkeypatch):
    def predict():
        predictor.arrays(["good", "bad"] * 9, lambda feed: {"y": feed["input_ids"]})

    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # which turns the library's guard off
    predictor = text_predictor(tmp_path)
    predict()
    child = multiprocessing.get_context("fork").Process(target=predict)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_entities_are_found_in_the_text_as_it_was_given(tmp_path):
    task = Reading("classes", "y", names=("O", "B-X", "I-X"))
    tags = np.array([0, 0, 0, 1, 2, 0, 0, 0, 0, 0])  # "good" begins one, and "bad" goes on
    predictor = text_predictor(tmp_path, task, prefix="film ")
    [one] = predictor.each(
        ["  good bad, good"], lambda feed: {"y": 9 * np.eye(3)[tags[feed["input_ids"]]]}
    )
    spans = [(e["label"], e["text"], e["start"]) for e in one.answer.fields["entities"]]
    assert spans == [("X", "good bad", 2), ("X", "good", 12)]


def test_an_answer_comes_from_the_text_and_not_from_the_question(tmp_path):
    def run(feed):
        return {"y": 9.0 * (feed["input_ids"] == 3), "end": 9.0 * (feed["input_ids"] == 4)}

    predictor = text_predictor(tmp_path, Reading("answer", "y", end="end"))
    found = predictor.arrays([("good bad", "café good film bad café")], run)
    assert found["answer"].tolist() == ["good film bad"]
    with pytest.raises(PlanforgeError, match="Pass a pair"):
        predictor.arrays(["good"], run)
    predictor = text_predictor(tmp_path, Reading("answer", "y", end="end"), profiles=((2, 99),))
    found = predictor.arrays([("good", "bad"), ("good", "film " * 99 + "good bad")], run)
    assert found["truncated"].tolist() == [False, True]


@pytest.mark.parametrize("last", ["Identity", "Softmax"])
def test_a_score_is_a_probability_and_no_items_give_the_same_names(tmp_path, last):
    model = graphs.model(
        f"""g (float[N,3,8,8] x) => (float[N,3] logits) {{
            means = ReduceMean<axes=[2,3], keepdims=0>(x)
            logits = {last}(means)
        }}"""
    )
    images = drawn_shapes.save_samples(tmp_path / "shapes", 6) / "images"
    project = Project(tmp_path / "p", model, images, ["tune.budget.trials=1"]).build()
    with planforge.load(project.release) as engine:
        found, none = engine.predict([Image.new("RGB", (8, 8), "white")]), engine.predict([])
    powers = np.exp((1 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225])
    assert found["score"] == pytest.approx([powers.max() / powers.sum()], abs=1e-5)
    assert {n: (a.ndim, len(a)) for n, a in none.items()} == {
        n: (a.ndim, 0) for n, a in found.items()
    }


def test_spaces_around_a_text_reach_the_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({"a": 1, " a": 2}, "a"))
    encoder = Preparation(TextSteps(9)).encoder(TOKENS, tokenizer.to_str())
    assert encoder.encode(" a", "").feed["input_ids"].tolist() == [[2]]


def test_classes_scores_masks_and_transcripts():
    def read(kind, values, **settings):
        return READERS[kind](Reading(kind, "y", **settings), {"y": np.array(values)}, None).fields

    for values, are_probabilities in ((np.log([0.2, 0.8]), False), ([0.2, 0.8], True)):
        found = read("classes", values, names=("no", "yes"), are_probabilities=are_probabilities)
        assert (found["label"], found["score"]) == ("yes", pytest.approx(0.8))
    assert read("classes", [0.2, 0.8])["score"] == pytest.approx(1 / (1 + np.exp(-0.6)))
    assert read("scores", [0.0], activation="sigmoid") == {"score": 0.5}
    assert read("mask", np.eye(2)[:, None], names=("sky", "road"))["mask"] == [[0, 1]]
    frames = np.eye(5)[[2, 2, 0, 2, 1, 1, 4, 3, 1]]
    assert read("transcript", frames, names=("<pad>", "|", "A", "B", "<unk>")) == {"text": "AA B"}


def test_an_image_is_the_same_in_every_form(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    model = reading.signature(image=("N", 3, 8, 8))
    encoder, [sample] = Preparation(image=ImageSettings()).encoder(model), reading.read(path, model)
    for item in (path, str(path), path.read_bytes(), Image.open(path), pixels):
        assert (encoder.encode(item, "").feed["image"] == sample.feed["image"]).all()
    with pytest.raises(PlanforgeError, match=r"array of float32.*takes images"):
        encoder.encode(graphs.normal(9, 14, 3), "")


@pytest.mark.extended
@pytest.mark.parametrize(("output", "metric"), [("logits", "miou"), ("reconstruction", "psnr")])
def test_a_map_of_pixels_gets_its_own_gate(tmp_path, output, metric):
    text = f"g (float[N,3,8,8] x) => (float[N,3,8,8] {output}) {{ {output} = Conv(x, w) }}"
    model = graphs.model(text, w=np.eye(3)[..., None, None])
    images = drawn_shapes.save_samples(tmp_path / "shapes", 6) / "images"
    project = Project(tmp_path / "p", model, images, ["tune.budget.trials=1"]).build()
    assert project.manifest["gates"][0]["metric"] == metric
    with planforge.load(project.release) as engine:
        found = engine.predict([Image.new("RGB", (20, 9), "blue")])
    mask = found["mask"] if metric == "miou" else found[output].argmax(1)
    assert mask.tolist() == [[[2] * 8] * 8]


def test_audio_is_mixed_and_resampled(tmp_path):
    def tone(rate):
        return np.sin(np.arange(rate // 10) * 2 * np.pi * 440 / rate) / 2

    soundfile.write(tmp_path / "a.flac", np.stack([tone(44100) * 1.5, tone(44100) / 2], 1), 44100)
    (tmp_path / "clips.csv").write_text("path,sentence\na.flac,a tone\n")
    model = reading.signature(wave=("N", "T"))
    [sample] = reading.read(tmp_path / "clips.csv", model, format="audio")
    np.testing.assert_allclose(sample.feed["wave"][0, 99:-99], tone(16000)[99:-99], atol=1e-3)
    assert sample.rows[0].label == "a tone"
    encoder = Preparation(audio=AudioSettings(normalize=True)).encoder(model)
    assert encoder.encode(tone(16000), "").feed["wave"].std() == pytest.approx(1, abs=1e-4)
    with pytest.raises(PlanforgeError, match="item 0 cannot be read as audio"):
        encoder.encode(tmp_path / "clips.csv", "item 0")

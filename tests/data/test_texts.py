"""Texts as people save them give the clean file's samples, or an error that names the cause."""

import pytest

from planforge.data.settings import ColumnSettings, TokenizerSettings
from planforge.errors import PlanforgeError
from support import reading

ENCODER = reading.signature(
    **dict.fromkeys(("input_ids", "attention_mask", "type_ids"), ("N", "L"))
)
CLEAN = 'text,label\n"good, good film",1\nbad café,0\n'
EXPECTED = [("good , good film", 1), ("bad café", 0)]


@pytest.fixture
def samples_in(tmp_path):
    def read(name, content, max_length=128, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        tokenizer = reading.save_tokenizer(tmp_path / "tokenizer.json")
        settings["tokenizer"] = TokenizerSettings(tokenizer, max_length=max_length)
        return reading.read(tmp_path / name, ENCODER, **settings)

    return read


def spelt(samples):
    return [
        (" ".join(reading.WORDS[i] for i in s.feed["input_ids"][0]), s.rows[0].label)
        for s in samples
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.csv", CLEAN.encode("utf-8-sig")),
        ("a.csv", CLEAN.encode("utf-16")),
        ("a.csv", CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r")),
        ("a.csv", CLEAN.replace("\n", "\n\n,\n")),
        ("a.csv", "Reviews, 2026\n\n" + CLEAN),
        ("a.csv", "sep=;\ntext;label\ngood, good film;1,0\nbad café;0,0"),
        ("A.CSV", ' Label , TEXT \n1, "good, good film"\n0.0, bad café'),
        ("a.csv", 'id,sentence,label,\n7,"good,\ngood film",1,\n8,bad café,0,\n'),
        ("a.csv", CLEAN.replace(",1", ",1E+00").replace(",0", ",0.00e+00")),
        ("a.csv", 'id,text,label\n7,"good, good film",1\n8,bad café,0\nTotal,,1\n'),
        ("a.csv", CLEAN + "Total,\n"),
        ("a.csv", CLEAN.replace("1", "\uff11")),
        ("a.txt", '"good, good film"\t"1"\n"bad café"\t"0"\n'),
        ("a.txt", "good, good film\t1\nbad café\t0\n"),
        ("a.txt", "label\ttext\n1\tgood, good film\n0\tbad café\n".encode("utf-16")),
        ("a.tsv", "text\tlabel\ngood, good film\t1\nbad café\t0\n"),
        (
            "a.jsonl",
            '{"text": "good, good film", "label": 1}\r\n\n{"Label": "0", "Text": "bad café"}',
        ),
    ],
)
def test_every_way_of_saving_a_table_gives_the_same_samples(samples_in, name, content):
    assert spelt(samples_in(name, content)) == EXPECTED


def test_a_comma_in_a_label_is_decimal_only_among_semicolons(samples_in):
    assert spelt(samples_in("a.csv", "text;label\ngood;0,5")) == [("good", 0.5)]
    assert spelt(samples_in("a.tsv", "text\tlabel\ngood\t3,5")) == [("good", "3,5")]


def test_a_sum_is_no_sample_but_the_word_may_be(samples_in):
    table = "text,label\ngood,1\nbad,0\nfilm,1\nTotal,"
    assert [len(samples_in("a.csv", table + label)) for label in "20"] == [3, 4]


@pytest.mark.parametrize("labels", [(1, 3), (0, 2)])
def test_classes_named_by_numbers_mean_the_same_in_every_format(samples_in, labels):
    files = {
        "a.csv": "text,label\ngood,%d\nbad,%d.0",
        "a.jsonl": '{"text": "good", "label": %d}\n{"text": "bad", "label": %d}',
    }
    for name, content in files.items():
        samples = samples_in(name, content % labels, classes=["1", "2", "3"])
        assert [sample.rows[0].label for sample in samples] == [0, 2]
        with pytest.raises(PlanforgeError, match="the label 0 is not in the list"):
            samples_in(name, content % (0, 3), classes=["1", "2", "3"])


def test_plain_text_has_a_sample_on_each_line(samples_in):
    samples = samples_in("a.txt", "\ufeffgood film\r\n\r\n  bad \r\n")
    assert spelt(samples) == [("good film", None), ("bad", None)]
    assert samples[1].origin == "a.txt, line 3"


def test_a_quote_in_tsv_is_an_ordinary_character(samples_in):
    samples = samples_in("a.tsv", 'text\tlabel\n" good\t1\nbad " film\t0\n')
    assert spelt(samples) == [('" good', 1), ('bad " film', 0)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "good\tbad film\n"),
        ("a.csv", "sentence1,sentence2\ngood,bad film\n"),
        ("a.jsonl", '{"query": "good", "passage": "bad film"}'),
    ],
)
def test_pairs(samples_in, name, content):
    [sample] = samples_in(name, content)
    assert spelt([sample]) == [("good [SEP] bad film", None)]
    assert sample.feed["type_ids"].tolist() == [[0, 0, 1, 1]]


def test_named_columns_classes_and_groups(samples_in):
    columns = ColumnSettings(text="Review Body", label="mood", group="author")
    content = "review_body,mood,author\ngood film good,Positive,a\nbad,negative,b\n"
    samples = samples_in("a.csv", content, 2, columns=columns, classes=["negative", "positive"])
    assert spelt(samples) == [("good film", 1), ("bad", 0)]
    assert [sample.rows[0].group for sample in samples] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "a.csv, line 3 is not UTF-8"),
        ("a.csv", "text,label\ngood, good film,1\n", "line 2 has 3 cells"),
        ("a.csv", 'text,label\n"good,1\nbad,0\n', "line 2 has a stray or unclosed quote"),
        ("a.csv", "good,1\nbad,0\n", "names no column of texts"),
        ("a.csv", "text,sentence\ngood,bad\n", "more than one column could be the text"),
        ("a.csv", "text,label\n,1\n", "line 2 has no text"),
        ("a.csv", "text,label\ngood,1\nbad,\n", "line 3 has no label"),
        ("a.jsonl", '{"text": "good"}\n{"text": ', "line 2 is not valid JSON"),
        ("a.jsonl", '{"text": 3}', "line 1 has no text"),
        ("a.txt", "good\nbad\tfilm\n", "line 2 has 1 tabs"),
        ("a.txt", "good film\tpositive\nbad film\tpositive\n", "looks like labels or ids"),
        ("a.txt", "7\tgood\n8\tbad\n", "looks like labels or ids"),
        ("a.csv", CLEAN.replace("1", "#DIV/0!"), "line 2 has the label '#DIV/0!'"),
        ("a.jsonl", '{"text": "good", "label": NaN}', "line 1 has the label nan"),
        ("a.csv", CLEAN + "Total,1", "line 4 starts with 'Total'"),
        ("a.csv", CLEAN.encode("utf-16")[:-1], "a.csv starts as UTF-16 text, but is cut short"),
        ("a.json", "[{}]".encode("utf-16")[:-1], "a.json starts as UTF-16 text, but is cut short"),
        pytest.param("a.jsonl", "[" * 100_000, "nested more than 32 levels", id="deep"),
        pytest.param("a.txt", "good " * 300_000, "line 1 is over the limit", id="long"),
        ("a.pkl", b"\x80\x04N.", "pickles never are"),
    ],
)
def test_a_faulty_file_names_the_line_and_the_cause(samples_in, name, content, message):
    with pytest.raises(PlanforgeError, match=message):
        samples_in(name, content)

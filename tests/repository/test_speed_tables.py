import json
from dataclasses import replace

import pytest
from benchmarks.speed import results
from benchmarks.speed.results import Entry, Result
from benchmarks.waiting import manual, samples, waits
from benchmarks.waiting.workloads import WORKLOADS

from planforge.config.overrides import parse_overrides
from planforge.runtime.manifest import Estimate

EMPTY_PAGE = "before\n" + "<!-- written by benchmarks.speed -->\n" * 2 + "after\n"


def entry(name, ms, score=0.9, **more):
    return Entry(name, (ms,), Estimate(ms, ms, ms), score, **more)


def result(workload, *rivals, **more):
    return Result("ort_cpu", workload, "a CPU", {}, {}, entry("release", 1), 0.9, rivals, **more)


def test_the_best_recipe_is_the_fastest_accurate_one_or_else_the_most_accurate():
    recipes = entry("quantize_a", 1, 0.5), entry("quantize_b", 2, 0.892), entry("quantize_c", 3)
    one = result("reranker", entry("FP32", 0.5, 0.99), *recipes)
    assert one.best_recipe().name == "quantize_b"
    assert replace(one, fp32_accuracy=0.99).best_recipe().name == "quantize_c"


def test_without_labels_the_best_recipe_must_pass_the_gate():
    failing = entry("quantize_a", 1, metric="scores", passed=False)
    one = replace(result("reranker", failing, entry("quantize_b", 2)), fp32_accuracy=None)
    assert one.best_recipe().name == "quantize_b"
    assert "| `scores` 0.9000, too low |" in results.tables([one])


def test_means_are_also_given_without_padded_text_and_for_mixed_lengths():
    ratios = {"distilbert-b8": 32, "resnet50-b8": 1, "reranker": 16}
    text = results.tables([result(name, entry("FP32", ms)) for name, ms in ratios.items()])
    assert "| FP32 | 8.00x of 3 | 4.00x of 2 | 16.00x of 1 | 1.00x |" in text


def test_a_new_result_replaces_only_its_workloads_row(tmp_path):
    file, names = tmp_path / "results.json", ("reranker", "resnet50-b8")
    results.keep([result(name, entry("FP32", 8)) for name in names], file)
    results.keep([result("reranker", entry("FP32", 2))], file)
    page = results.page_with(EMPTY_PAGE, results.read(file))
    assert "| FP32 | 4.00x of 2 |" in page
    assert page.startswith("before\n") and page.endswith("after\n")


def test_a_wait_replaces_the_one_under_its_short_name(tmp_path):
    file = tmp_path / "results.json"
    wait = {"backend": {"name": "tensorrt", "device": "H100"}, "trials": 1}
    file.write_text(json.dumps({"tensorrt vit": wait | {"workload": "vit"}}))
    waits.keep([wait | {"workload": name, "trials": 2} for name in ("vit-b32", "detr")], file)
    assert [(one["workload"], one["trials"]) for one in waits.read(file)] == [("vit-b32", 2)]


def test_the_manual_shows_the_stored_results():
    page = manual.PAGE.read_text()
    assert results.page_with(page, results.read(results.FILE)) == page
    assert waits.page_with(page, waits.read(waits.FILE)) == page


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_sets_only_its_data_and_shapes(name):
    overrides = parse_overrides(WORKLOADS[name].overrides())
    assert {keys[0] for keys, _ in overrides.values} <= {"data", "profile"}
    assert not overrides.groups


def test_about_half_of_a_batch_of_passages_is_padding(tmp_path):
    (tmp_path / "sst2").mkdir()
    rows = (f'"{"word " * (5 + n % 30)}{n}\t1\n' for n in range(90))
    (tmp_path / "sst2/dev.tsv").write_text("text\tlabel\n" + "".join(rows))
    pairs = map(json.loads, samples.passages(tmp_path, tmp_path).read_text().splitlines())
    lengths = [len(f"{pair['query']} {pair['passage']}".split()) for pair in pairs]
    longest = sum(32 * max(lengths[at : at + 32]) for at in range(0, len(lengths), 32))
    assert 0.4 < sum(lengths) / longest < 0.6

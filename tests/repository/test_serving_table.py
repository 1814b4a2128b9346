from benchmarks.serving import results
from benchmarks.waiting import manual

POINT = {"batch": 8, "streams": 2, "samples_per_second": 3000, "p99_ms": 6}
BUILT = {
    "backend": {"device": "a GPU", "versions": {"runtime": "1"}},
    "route": {"precision": "int8"},
    "set": [],
    "tuned": POINT | {"inputs": "device"},
}


def test_a_run_that_was_cut_short_has_a_row_and_a_later_one_replaces_it(tmp_path):
    file = tmp_path / "results.json"
    results.keep({"tensorrt resnet50": BUILT}, file)
    assert "| 3,000/s at 8 by 2, p99 6 ms |  |  |" in results.text(results.read(file))
    race = {
        "name": "FP16",
        "release": POINT,
        "baseline": POINT | {"samples_per_second": 1500},
        "speedup": {"value": 2, "low": 1.9, "high": 2.1},
    }
    more = {"race from device": race, "top1": {"release": 0.792, "fp32": 0.8}}
    results.keep({"tensorrt resnet50": BUILT | more}, file)
    text = results.text(results.read(file))
    assert text.count("3,000/s") == 1
    assert "FP16: 1,500/s at 8 by 2, p99 6 ms | 2.00x (1.90 to 2.10)" in text
    assert "Top-1 is 79.20%, 99.00% of FP32's" in text


def test_the_manual_has_the_stored_figures():
    page = manual.PAGE.read_text()
    assert results.page_with(page, results.read(results.FILE)) == page

from dataclasses import replace

from benchmarks.speed import results
from benchmarks.speed.results import Result, Rival

from planforge.runtime.manifest import Estimate


def result(workload, *rivals, in_means=True):
    rivals = tuple(Rival(n, ms, Estimate(ms, ms, ms), accuracy) for n, ms, accuracy in rivals)
    return Result("ort_cpu", workload, in_means, "a CPU", {}, {}, 1, 1, 1, 0.9, 0.9, None, rivals)


def test_the_best_recipe_is_the_fastest_accurate_one_or_else_the_most_accurate():
    recipes = [("quantize_a", 1, 0.5), ("quantize_b", 2, 0.892), ("quantize_c", 3, 0.9)]
    one = result("w", ("FP32", 0.5, 0.99), *recipes)
    assert one.best_recipe().name == "quantize_b"
    assert replace(one, fp32_accuracy=0.99).best_recipe().name == "quantize_c"


def test_results_merge_by_workload_and_only_some_count_in_the_means(tmp_path):
    file, page = tmp_path / "results.json", tmp_path / "page.md"
    page.write_text("before\n" + "<!-- written by benchmarks.speed -->\n" * 2 + "after\n")
    results.merge(file, [result("a", ("FP32", 100, 0.9)), result("b", ("FP32", 8, 0.9))])
    results.merge(
        file, [result("a", ("FP32", 2, 0.9)), result("c", ("FP32", 50, 0.9), in_means=False)]
    )
    for _ in range(2):
        results.write_tables(page, results.read(file))
    text = page.read_text()
    assert text.count("| `ort_cpu` | FP32 | 2 | 4.00x | 2.00x |") == 1
    assert text.startswith("before\n") and text.endswith("after\n") and "50.00x" in text

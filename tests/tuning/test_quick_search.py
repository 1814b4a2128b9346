"""The default search on a runtime that behaves as TensorRT does: few builds, the best first."""

import contextlib
import re

import pytest

from planforge import progress
from planforge.errors import PlanforgeError
from planforge.precision.quantization import block_rules
from planforge.precision.sensitivity.ladder import read_ladders
from planforge.tuning.clock import Clock, OutOfTime
from planforge.tuning.lazy_ladders import LazyLadders
from support import block_graphs, faulty, graphs
from support.projects import Project

GUESS = {"precision": "fp16", "cuda_graph": "on", "one_token": "on"}
PLAIN = {"precision": "fp16", "cuda_graph": "on"}
SPEEDS = [
    {"when": {"precision": "fp16"}, "latency": 0.5},
    {"when": {"cuda_graph": "on"}, "latency": 0.8},
    {"when": {"one_token": "on"}, "latency": 0.5},
]
LEFT_OUT = "dynamic_blocks skip_layer_norm_fusion gelu_approximation transformer_fusions"


def project_with(tmp_path, rules=(), *overrides, precisions=("fp32", "fp16", "bf16")):
    python = faulty.interpreter(
        tmp_path / "worker", [*SPEEDS, *rules], compiles=True, on_gpu=True, precisions=precisions
    )
    settings = [f"backend.python={python}", "precision=auto", "tune.budget.trials=16", *overrides]
    model, data = graphs.token_classifier(), {"x": graphs.normal(400, 6, 64)}
    project = Project(tmp_path / "project", model, data, settings)
    knobs = dict.fromkeys(LEFT_OUT.split())
    project.write("conf/space/quick.yaml", {"base": "quick", "knobs": knobs})
    project.write("conf/gate/default.yaml", {"checks": {"relative": {"limit": 0.2}}})
    return project


def tried(project):
    return [trial["changes"] for trial in project.trials]


def test_three_builds_settle_it_and_the_gain_is_over_plain_fp16(tmp_path, capsys):
    project = project_with(tmp_path).build()
    assert tried(project) == [GUESS, PLAIN, {}]
    manifest = project.manifest
    assert (manifest["changes"], manifest["next_steps"]) == (GUESS, [])
    assert (manifest["speedup"]["value"], manifest["latency_ms"]["default"]) == (
        pytest.approx(5),
        10,
    )
    assert manifest["plain"]["route"] == PLAIN
    assert manifest["plain"]["speedup"]["value"] == pytest.approx(2)
    assert "2.00x over plain FP16 with a CUDA graph" in capsys.readouterr().out
    assert "2.00x as fast as plain FP16" in (project.release / "report.html").read_text()
    ladders = read_ladders(project.folder / "build/main/finalists")
    assert not any(ladder.groups for ladder in ladders.values())


@pytest.mark.parametrize(
    ("overrides", "seconds"),
    [
        ((), [2000, 1000, 0]),
        (("tune.budget.seconds=2500",), [1000, 1000, 0]),
        (("tune.budget.seconds=1900",), [0, 0, 0]),
        (("space=thorough", "tune.budget.trials=4"), [3000, 2000, 1000, 0]),
    ],
)
def test_each_trial_says_how_long_the_others_will_take(tmp_path, outlooks, overrides, seconds):
    project_with(tmp_path, [], *overrides).build()
    assert outlooks == seconds


@pytest.mark.parametrize("search", ["auto", "full"])
def test_no_more_trials_are_foreseen_than_the_space_has(tmp_path, outlooks, search):
    overrides = [f"tune.search={search}", "tune.budget.trials=100"]
    faulty.tuned(tmp_path, [], {"spinning": ["on", "off"]}, overrides=overrides).build()
    assert outlooks == [1000, 0]


@pytest.fixture
def outlooks(monkeypatch):
    """The seconds that each trial expects of those after it, if every build takes 1,000."""
    shown = []

    @contextlib.contextmanager
    def step(title, total=None, seconds=None):
        yield (own := progress.Step(title, total, seconds))
        if title.startswith("trial "):
            shown.append(int("".join(re.findall(r"then about (\d+) s of other", str(own))) or 0))

    monkeypatch.setattr(progress, "step", step)
    monkeypatch.setattr(Clock, "expected", lambda self, builds: 1000 * builds)
    return shown


def test_a_faster_precision_is_tried_but_not_one_that_only_shrinks_weights(tmp_path):
    rules = [{"when": {"precision": "int8"}, "latency": 0.3}]
    precisions = ("fp32", "fp16", "bf16", "int8", "int4")
    project = project_with(tmp_path, rules, "profile.main.dims.N=32", precisions=precisions)
    order = [changes.get("precision") for changes in tried(project.build())]
    assert (order, project.manifest["route"]["precision"]) == (
        ["fp16", "fp16", "int8", None],
        "int8",
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    ("left_out", "int8_time", "seconds", "order", "winner"),
    [
        ("at a width of 64", 0.1, None, ["fp16", "fp16", None], "fp16"),
        ("whose length varies", 0.1, None, ["fp16", "fp16", None], "fp16"),
        ("on packed rows", 0.1, None, ["fp16", "fp16", "fp16", None], "fp16"),  # and unpacked
        ("", 0.1, None, ["int8", "fp16", None], "int8"),
        ("", 0.9, None, ["int8", "fp16", "fp16", None], "fp16"),
        ("", 0.1, 900, ["fp16", "fp16", "int8", None], "int8"),
    ],
)
def test_whole_blocks_are_the_guess_where_they_can_win(
    tmp_path, monkeypatch, left_out, int8_time, seconds, order, winner
):
    if "width" not in left_out:  # a model of the real thresholds' size would take a minute
        monkeypatch.setattr(block_rules, "_NARROWEST", 64)
        monkeypatch.setattr(block_rules, "_FEWEST_VALUES", 32 * 12 * 64)
    rules = [*SPEEDS, {"when": {"blocks": "whole"}, "latency": int8_time}]
    dialect = {"max_opset": 17, "quantization": "symmetric", "precisions": ("fp32", "fp16", "int8")}
    python = faulty.interpreter(tmp_path / "worker", rules, compiles=True, on_gpu=True, **dialect)
    settings = [f"backend.python={python}", "precision=auto", "profile.main.dims.N=32"]
    settings += [f"tune.budget.seconds={seconds}"] * bool(seconds)
    settings += ["release.interface=plain"] * ("packed" not in left_out)
    length = "S" if "varies" in left_out else 12
    settings += ["profile.main.dims.S={min: 2, opt: 12, max: 16}"] * (length == "S")
    model, data = block_graphs.encoder(blocks=1, length=length), graphs.tokens(200)
    project = Project(tmp_path / "project", model, data, [*settings, "tune.budget.trials=16"])
    knobs = dict.fromkeys(LEFT_OUT.split())
    project.write("conf/space/quick.yaml", {"base": "quick", "knobs": knobs})
    project.write("conf/gate/default.yaml", {"checks": {"relative": {"limit": 0.4}}})
    manifest = project.build().manifest
    assert [changes.get("precision") for changes in tried(project)] == order
    assert (manifest["route"]["precision"], manifest["route"]["one_token"]) == (winner, "on")
    assert (manifest["route"].get("blocks") == "whole") == (winner == "int8")
    notes = [step for step in manifest["next_steps"] if "int8 is not built" in step]
    assert [left_out in note for note in notes] == [True] * bool(left_out)


def test_a_rewrite_that_costs_accuracy_is_taken_out_without_a_ladder(tmp_path):
    project = project_with(tmp_path, [{"when": {"one_token": "on"}, "output": "scaled"}]).build()
    assert (tried(project), project.manifest["changes"]) == ([GUESS, PLAIN, {}], PLAIN)
    (step,) = project.manifest["next_steps"]
    assert "one_token=on precision=fp16` was 2.0x as fast" in step
    assert "was 0.5, and the limit is 0.2" in step


@pytest.mark.parametrize("budget", ["seconds=0.001", "trials=16"])
def test_a_space_of_one_low_precision_ships_it_without_measuring_its_ladder(tmp_path, budget):
    precisions = ("fp32", "fp16", "int8")
    overrides = "space.knobs.precision=int8", f"tune.budget.{budget}"
    project = project_with(tmp_path, [], *overrides, precisions=precisions).build()
    assert project.manifest["route"]["precision"] == "int8"
    assert len(tried(project)) == 1 or "trials" in budget
    assert not read_ladders(project.folder / "build/main/finalists")["int8"].groups


def test_a_long_search_sweeps_its_knobs_before_it_measures_a_ladder(tmp_path):
    project = project_with(tmp_path, [], "tune.budget.trials=5", precisions=("fp32", "fp16"))
    project.write("conf/space/quick.yaml", {"base": "thorough"})
    assert len(tried(project.build())) == 5
    assert not read_ladders(project.folder / "build/main/finalists")["fp16"].groups


def test_a_model_that_no_cuda_graph_holds_is_compared_with_fp16_alone(tmp_path):
    manifest = (
        project_with(tmp_path, [{"when": {"cuda_graph": "on"}, "refuse": "no"}]).build().manifest
    )
    assert manifest["changes"] == {"precision": "fp16", "one_token": "on"}
    assert manifest["plain"]["route"] == {"precision": "fp16"}


@pytest.mark.parametrize("budget", ["seconds=0.001", "trials=2"])
def test_the_least_budget_ships_the_guess_and_says_that_it_ran_out(tmp_path, budget):
    project = project_with(tmp_path, [], f"tune.budget.{budget}").build()
    assert tried(project) == ([GUESS] if "seconds" in budget else [GUESS, {}])
    assert project.manifest["changes"] == GUESS
    assert f"Raise tune.budget.{budget.partition('=')[0]}" in project.manifest["next_steps"][0]


def test_serving_is_compared_with_the_default_route_if_plain_fp16_never_ran(tmp_path, capsys):
    project = project_with(tmp_path, [], "tune=serving", "tune.budget.trials=2").build()
    assert (tried(project), project.manifest["plain"]) == ([GUESS, {}], None)
    assert "5.00x over the default route, in FP32" in capsys.readouterr().out
    assert "Speed-up over the default<" in (project.release / "report.html").read_text()


def test_a_budget_that_leaves_no_safer_route_is_named_when_validation_fails(tmp_path):
    rules = [{"when": {"one_token": "on"}, "output": "wrong_at_max"}]
    with pytest.raises(PlanforgeError, match=r"Fix: raise tune\.budget\.seconds"):
        project_with(tmp_path, rules, "tune.budget.seconds=0.001").build()


@pytest.mark.extended
def test_a_build_that_outlasts_the_budget_is_stopped(tmp_path):
    rules = [
        {"when": {"one_token": "on"}, "build_seconds": 0},
        {"when": {"precision": "int8"}, "build": "hang"},
    ]
    project = project_with(
        tmp_path, rules, "tune.budget.seconds=12", precisions=("fp32", "fp16", "int8")
    )
    assert project.build().manifest["changes"] == GUESS
    assert {trial["status"] for trial in project.trials} == {"passed"}


def test_time_that_is_left_goes_to_fresh_builds_and_the_best_ships(tmp_path):
    luck = [{"build_luck": [1, 1, 1, 0.9, 0.95]}]
    project = project_with(tmp_path, luck, "tune.budget.seconds=3600").build()
    assert project.manifest["latency_ms"]["tuned"] == pytest.approx(1.8)
    assert (project.release / "timing.cache").read_text() == "4 "


def test_a_build_on_a_busy_gpu_eliminates_nothing_and_leaves_no_timings(tmp_path):
    project = project_with(tmp_path, [{"build_luck": [2.5, 1, 1, 1, 1], "busy_until": 1}]).build()
    assert (project.manifest["changes"], project.manifest["next_steps"]) == (GUESS, [])
    assert project.manifest["latency_ms"]["tuned"] == pytest.approx(2)
    assert "1" not in (project.release / "timing.cache").read_text().split()


def test_a_gpu_that_stays_busy_is_reported_and_the_next_run_builds_again(tmp_path):
    project = project_with(tmp_path, [{"build_luck": [2, 2, 2, 1, 1, 1], "busy_until": 3}]).build()
    assert "Another process was using the GPU" in project.manifest["next_steps"][0]
    faulty.interpreter(
        tmp_path / "worker",
        [*SPEEDS, {"build_luck": [2, 2, 2, 1, 1, 1]}],
        compiles=True,
        on_gpu=True,
    )
    manifest = project.build(["tune", "validate", "serialize"]).manifest
    assert (manifest["latency_ms"]["tuned"], manifest["next_steps"]) == (pytest.approx(2), [])


def test_a_crash_is_tried_once_more(tmp_path):
    project = project_with(tmp_path, [{"build": "killed_once"}]).build()
    assert [trial["status"] for trial in project.trials] == ["passed"] * 3


def test_a_resumed_search_allows_for_a_machine_that_has_become_slower(tmp_path):
    rules = [{"when": {"prepacking": "off"}, "latency": 0.8}]
    project = faulty.tuned(tmp_path, rules, overrides=["tune.budget.trials=2"]).build()
    faulty.interpreter(tmp_path / "worker", [*rules, {"latency": 3}])
    project.set({"tune.budget.trials": 20})
    assert project.build().manifest["changes"] == {"prepacking": "off"}
    assert "slow" not in {trial["status"] for trial in project.trials}


@pytest.mark.parametrize("shortcut", ["Conv(x, w1)", "Identity(x)"])
def test_a_shortcut_is_merged_where_the_model_has_one(tmp_path, shortcut):
    text = f"""g (float[N,16,8,8] image) => (float[N,16,8,8] y) {{
        stem = Conv(image, w0)  x = Relu(stem)  inner = Conv(x, w2)  active = Relu(inner)
        own = Conv(active, w3)  short = {shortcut}  sum = Add(short, own)  y = Relu(sum)
    }}"""
    weights = {f"w{n}": graphs.normal(16, 16, 1, 1, seed=n, scale=0.25) for n in range(4)}
    gains = ({"precision": "int8"}, {"shortcuts": "merged"})
    rules = [*SPEEDS, *({"when": when, "latency": 0.3} for when in gains)]
    dialect = {"quantization": "symmetric", "precisions": ("fp32", "fp16", "int8")}
    python = faulty.interpreter(tmp_path / "worker", rules, compiles=True, on_gpu=True, **dialect)
    settings = [f"backend.python={python}", "precision=auto", "tune.budget.trials=16"]
    data = {"image": graphs.normal(300, 16, 8, 8)}
    project = Project(tmp_path / "project", graphs.model(text, **weights), data, settings)
    project.write("conf/space/quick.yaml", {"base": "quick"})
    project.write("conf/gate/default.yaml", {"checks": {"relative": {"limit": 0.2}}})
    has_one = "Conv" in shortcut
    assert any("shortcuts" in changes for changes in tried(project.build())) == has_one
    assert ("shortcuts" in project.manifest["changes"]) == has_one


def test_under_a_time_limit_a_missed_guess_keeps_its_rewrites_before_any_ladder(
    tmp_path, monkeypatch
):
    def takes_all_the_time(self, precision):
        self._context.job.clock.start -= 1000
        raise OutOfTime

    monkeypatch.setattr(LazyLadders, "learn", takes_all_the_time)
    rules = [SPEEDS[2], {"when": {"precision": "int8"}, "latency": 0.5, "output": "scaled"}]
    python = faulty.interpreter(tmp_path / "cpu", rules)
    project = project_with(tmp_path, [], "tune.budget.seconds=1000", f"backend.python={python}")
    changes = project.build().manifest["changes"]
    assert tried(project)[0]["precision"] == "int8"
    assert tried(project)[1] == changes
    assert changes == {"one_token": "on", "fused_gelu": "on"}

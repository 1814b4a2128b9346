import math
import random
from dataclasses import replace

import pytest
from search_rig import axis, drive, fastest

from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search import screening
from planforge.search.selection import finalists
from planforge.search.strategy import Outcome

SMALL = Space(
    [
        axis("precision", "graph", ("fp32", "fp16", "bf16"), guess="fp16"),
        axis("cuda_graph", "runtime", guess="on"),
        axis("algo", values=("a", "b", "c")),
        *map(axis, ("nhwc", "fuse", "idle", "broken")),
    ]
)
LARGE = Space([axis(f"k{index}", "compiler") for index in range(120)])
EFFECTS = {"k3": 0.9, "k40": 0.94, "k77": 0.88, "k5": 1.1, "k60": 0.8}


def small(route):
    if "broken" in route:
        return Outcome("crashed")
    latency = {"fp32": 4, "fp16": 2, "bf16": 1.8}[route.get("precision", "fp32")]
    latency *= {0: 1, 1: 1.02, 2: 0.7}[("nhwc" in route) + ("fuse" in route)]
    # A runtime knob leaves the engine, and so its identity, as it was.
    identity = repr([item for item in route.items() if item[0] != "cuda_graph"])
    return Outcome("passed", latency if "cuda_graph" in route else max(latency, 5), identity)


def large(route):
    if "k90" in route:
        return Outcome("crashed")
    latency = math.prod(EFFECTS.get(name, 1) for name in route)
    return Outcome("inaccurate" if "k60" in route else "passed", latency)


def test_knobs_that_pay_only_together_are_found_in_the_default_budget():
    best = {"precision": "bf16", "cuda_graph": "on", "nhwc": "on", "fuse": "on"}
    assert fastest(drive("auto", SMALL, small, trials=16)) == Route(best)


@pytest.mark.parametrize("packed", [0.5, 1.1, 1.25, 2])
def test_a_doubted_guess_costs_one_trial_and_ships_only_if_it_pays(packed):
    effects = {"pack": packed, "lean": 0.9, "fuse": 0.9}
    space = Space([axis(name, "graph", guess="on") for name in effects], brief=True)
    space.doubted = ("pack",)
    outcomes = drive("auto", space, lambda r: Outcome("passed", math.prod(map(effects.get, r))))
    assert set(fastest(outcomes)) == {name for name, effect in effects.items() if effect < 1}
    assert len(outcomes) == 3


def test_a_brief_search_keeps_the_rest_of_a_guess_that_one_rewrite_spoils():
    names = ("pack", "lean", "fuse")
    space = Space([axis(name, "graph", guess="on") for name in names], brief=True)
    outcomes = drive(
        "auto", space, lambda r: Outcome("inaccurate" if "pack" in r else "passed", 0.9 ** len(r))
    )
    assert set(fastest(outcomes)) == {"lean", "fuse"}


def test_the_good_half_of_a_failed_guess_is_kept():
    def build(route):
        return Outcome("refused") if route.get("precision") == "fp16" else small(route)

    assert {"precision", "cuda_graph"} <= set(fastest(drive("auto", SMALL, build, trials=8)))


@pytest.mark.parametrize("culprit", range(12))
def test_one_bad_knob_in_a_long_guess_is_found_by_halving(culprit):
    names = [f"k{index}" for index in range(12)]

    def build(route):
        return (
            Outcome("refused") if names[culprit] in route else Outcome("passed", 0.9 ** len(route))
        )

    space = Space([axis(name, "graph", guess="on") for name in names])
    assert set(fastest(drive("auto", space, build, trials=10))) == set(names) - {names[culprit]}


def test_a_salvaged_guess_that_is_inaccurate_is_tried_in_the_starting_precision():
    names = [f"k{index}" for index in range(8)]
    rung = axis("rung", "graph", ("0", "1"), when={"precision": ("fp16",)}, ladder=True)
    precision = axis("precision", "graph", ("fp32", "fp16"), guess="fp16")
    space = Space([precision, rung, *(axis(name, "graph", guess="on") for name in names)])

    def build(route):
        if "k7" in route:
            return Outcome("refused")
        return Outcome("inaccurate" if "precision" in route else "passed", 0.9 ** len(route))

    assert set(fastest(drive("auto", space, build, trials=12))) == set(names[:7])


def test_a_warm_start_comes_first_without_what_the_space_has_lost():
    earlier = Route({"nhwc": "on", "fuse": "on", "gone": "on", "algo": "z"})
    routes = list(drive("auto", SMALL, small, trials=2, warm_start=[earlier]))
    assert routes[1] == Route({"nhwc": "on", "fuse": "on"})


@pytest.mark.parametrize("seed", range(3))
def test_screening_finds_exactly_the_helpful_knobs_in_half_the_builds(seed):
    assert set(fastest(drive("auto", LARGE, large, seed, trials=60))) == {"k3", "k40", "k77"}


@pytest.mark.parametrize("seed", range(2))
def test_screening_finds_a_pair_and_sheds_the_rest(seed):
    def build(route):
        return Outcome("passed", 1 - 0.2 * ({"k1", "k9"} <= set(route)))

    assert set(fastest(drive("auto", LARGE, build, seed))) == {"k1", "k9"}


def test_noise_between_equal_engines_is_not_chased():
    def builds(identity):
        chance = random.Random(0)
        return len(
            drive("auto", LARGE, lambda _: Outcome("passed", chance.gauss(1, 0.03), identity))
        )

    assert builds("same") < 15 < builds(None)


def test_a_journal_replays_to_the_same_routes():
    chance = random.Random(0)
    journal = drive("auto", LARGE, lambda r: Outcome("passed", chance.gauss(1, 0.02)), seed=4)
    for remembered in (screening._next_batch, screening._summary, screening._best):
        remembered.cache_clear()  # as in a new process
    assert list(drive("auto", LARGE, journal.__getitem__, seed=4)) == list(journal)


@pytest.mark.parametrize("seed", range(25))
def test_it_ends_and_stays_in_the_space_whatever_it_hears(seed):
    chance, axes = random.Random(seed), []
    for index in range(chance.choice((0, 1, 4, 7, 24))):
        layers = ("graph", "builder", "runtime") if index < 5 else ("compiler",)
        values = tuple("abcd"[: chance.randint(1, 4)])
        when = {chance.choice(axes).name: ("a", "b")} if axes and chance.random() < 0.3 else {}
        guess, ladder = chance.choice(values), index == 2
        axes.append(axis(f"k{index}", chance.choice(layers), values, guess, when, ladder))

    def build(_):
        status = chance.choice(("passed", "passed", "inaccurate", "crashed"))
        latency = None if status == "crashed" else chance.uniform(1, 2)
        return Outcome(status, latency, chance.choice((None, None, "x")))

    assert len(drive("auto", Space(axes), build, seed, trials=5000)) < 5000


RUNGS = tuple(map(str, range(16)))


def quantized(guess, *others):
    int8 = {"precision": ("int8",)}
    return Space(
        [
            axis("precision", "graph", ("fp32", "int8")),
            axis("rung", "graph", RUNGS, guess, int8, ladder=True),
            *(axis(name, "graph", when=int8) for name in others),
        ]
    )


def climb(space, passes, int8_ms=1.0, trials=None):
    def build(route):
        if "precision" not in route:
            return Outcome("passed", 10)
        rung = int(route.get("rung", "0"))
        return Outcome("passed" if passes(route, rung) else "inaccurate", int8_ms + rung / 4)

    return drive("auto", space, build, trials=trials)


@pytest.mark.parametrize("guess", ["0", "6", "15"])
@pytest.mark.parametrize("needed", [0, 5, 6, 11, 15])
def test_the_fastest_passing_rung_takes_a_logarithmic_number_of_tries(guess, needed):
    outcomes = climb(quantized(guess), lambda _, rung: rung >= needed, trials=7)
    assert list(outcomes)[1].get("rung", "0") == guess
    assert fastest(outcomes) == quantized(guess).route({"precision": "int8", "rung": str(needed)})


def test_a_ladder_that_cannot_win_is_not_climbed():
    outcomes = climb(quantized("2"), lambda _, rung: rung > 9, int8_ms=11)
    assert [route["rung"] for route in outcomes if route] == ["2"]


def test_a_precision_that_never_passes_does_not_take_the_rest_of_the_guess_with_it():
    space = Space(
        [
            axis("precision", "graph", ("fp32", "int8"), "int8"),
            *list(quantized("0", "entropy", "smoothing").axes.values())[1:],
            axis("fusion", guess="on"),
        ]
    )

    def build(route):
        if "precision" in route:
            return Outcome("inaccurate", 1)
        return Outcome("passed", 8 if "fusion" in route else 10)

    assert fastest(drive("auto", space, build, trials=8)) == Route({"fusion": "on"})


def test_another_calibration_rescues_a_precision():
    space = quantized("3", "entropy")
    outcomes = climb(space, lambda route, rung: "entropy" in route and rung >= 2, trials=10)
    best = Route({"precision": "int8", "rung": "2", "entropy": "on"})
    assert finalists(space, outcomes, 1)[0] == best


def test_what_may_gain_is_built_before_the_guess_is_doubted():
    precision = axis("precision", "graph", ("fp32", "fp16", "int8"), guess="fp16")
    space = Space(
        [
            replace(precision, speeds={"fp32": 0, "fp16": 1, "int8": 2}),
            axis("rewrite", "graph", guess="on"),
            axis("placement", "graph"),
            axis("level"),
        ]
    )

    def build(route):
        return Outcome("passed", 1 if route == space.first_guess else 2)

    guess = space.first_guess
    changes = ({"precision": "int8"}, {"placement": "on"}, {"level": "on"})
    doubts = ({"rewrite": "off"}, {"precision": "fp32"})
    expected = [Route(), guess, *(space.step(guess, one) for one in (*changes, *doubts))]
    assert list(drive("auto", space, build, trials=7)) == expected

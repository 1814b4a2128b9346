import itertools
import math
import random
from dataclasses import replace

import pytest
from search_rig import axis, drive, fastest

from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search import effects
from planforge.search.forecast import forecast
from planforge.search.strategies import start
from planforge.search.strategy import CLEARLY_SLOWER, Outcome

SPACE = Space([axis(f"k{index}", "compiler") for index in range(100)])
GAINS = {"k3": 0.9, "k40": 0.94, "k77": 0.88}


def timed(route, factors=GAINS, noise=0.01):
    luck = random.Random(repr(route)).lognormvariate(0, noise)
    return Outcome("passed", luck * math.prod(factors.get(name, 1) for name in route))


@pytest.mark.parametrize("seed", range(2))
def test_gains_that_one_build_cannot_tell_from_noise_are_found(seed):
    helpful, harmful = {"k3", "k22", "k40", "k77"}, {"k9", "k51", "k68"}
    small = dict.fromkeys(helpful, 0.98) | dict.fromkeys(harmful, 1.02)
    best = fastest(drive("auto", SPACE, lambda route: timed(route, small), seed, 70))
    assert set(best) & set(small) == helpful


@pytest.mark.parametrize("status", ["crashed", "inaccurate"])
def test_gains_are_found_though_a_fifth_of_the_knobs_fail(status):
    def build(route):
        if not any(name.endswith(("5", "6")) for name in route):
            return timed(route)
        return Outcome(status, timed(route).latency_ms if status == "inaccurate" else None)

    assert set(GAINS) <= set(fastest(drive("auto", SPACE, build, trials=90)))


@pytest.mark.parametrize("seed", range(2))
def test_a_route_too_slow_to_be_checked_does_not_vouch_for_its_knobs(seed):
    def build(route):
        latency = timed(route, GAINS | {"k8": 0.8, "k10": 3, "k11": 3, "k12": 3}).latency_ms
        is_caught = "k8" in route and latency < CLEARLY_SLOWER
        return Outcome("inaccurate" if is_caught else "passed", latency)

    assert set(GAINS) <= set(fastest(drive("auto", SPACE, build, seed, 50)))


@pytest.mark.extended
def test_every_value_of_a_long_knob_is_tried():
    values = tuple(map(str, range(100)))
    space = Space([axis("tile", "compiler", values)])
    outcomes = drive("auto", space, lambda r: replace(timed(r, noise=0.05), identity="same"))
    assert len(outcomes) == len(values)


def test_the_forecast_is_exact_for_the_batch_after_the_one_being_built():
    journal = drive("auto", SPACE, timed, trials=70)
    routes = list(journal)
    for heard in (1, 5, 9):
        known = {route: journal[route] for route in routes[:heard]}
        expected = forecast(lambda: start("auto", SPACE, 0, 70), SPACE, known, 70)
        assert list(itertools.islice(expected, 8)) == routes[heard : heard + 8]


def test_a_replay_fits_nothing_again(monkeypatch):
    journal = drive("auto", SPACE, timed, trials=70)
    monkeypatch.delattr(effects, "fit")
    assert list(drive("auto", SPACE, journal.__getitem__, trials=70)) == list(journal)


def test_a_guessed_knob_that_hurts_is_undone():
    space = Space([axis(f"k{i}", "compiler", guess="on" if i < 4 else None) for i in range(40)])

    def build(route):
        return Outcome("passed", math.prod({"k1": 1.1, "k3": 0.7}.get(name, 1) for name in route))

    assert fastest(drive("auto", space, build, trials=40)) == Route({"k3": "on"})

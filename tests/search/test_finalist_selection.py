import random
from dataclasses import replace

from search_rig import axis

from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search.comparison import ROUNDS
from planforge.search.selection import finalists, rank
from planforge.search.strategy import Outcome

SPACE = Space([axis("half", "graph"), *map(axis, "abc")])


def on(*names):
    return Route(dict.fromkeys(names, "on"))


def passed(latencies):
    return {route: Outcome("passed", latency) for route, latency in latencies.items()}


def ranked(latencies, noise=0.002):
    chance = random.Random(0)
    rounds = {
        r: [ms * chance.gauss(1, noise) for _ in range(ROUNDS)] for r, ms in latencies.items()
    }
    return rank(list(latencies), on(), rounds)


def test_finalists_include_the_baseline_and_the_fastest_on_its_graph():
    outcomes = passed({on(): 9, on("b"): 8, on("a"): 7, on("half"): 5, on("half", "a"): 4})
    outcomes[on("half", "b")] = Outcome("inaccurate", 1)
    assert finalists(SPACE, outcomes, 1) == [on("half", "a"), on("a"), on()]


def test_a_route_outside_the_space_is_no_finalist():
    space = Space([replace(axis("half", "graph"), values=("on",), start="on")])
    assert finalists(space, passed({on(): 1, on("half"): 2}), 3) == [on("half")]
    assert finalists(space, passed({on(): 1}), 3) == []


def test_noise_widens_the_field():
    outcomes = passed({on(): 2, on("a"): 1, on("b"): 1.05, on("c"): 1.5})
    assert finalists(SPACE, outcomes, 1) == [on("a"), on()]
    assert finalists(SPACE, outcomes, 1, noise=0.03) == [on("a"), on("b"), on()]


def test_a_simple_route_is_not_crowded_out_by_lucky_ones():
    outcomes = passed({on(): 2, on("a", "b"): 1, on("a", "c"): 1.001, on("a"): 1.005})
    assert on("a") in finalists(SPACE, outcomes, 2)


def test_the_baseline_ships_unless_clearly_beaten():
    assert ranked({on(): 1, on("a"): 0.995})[0] == on()
    assert ranked({on(): 1, on("a"): 0.97}, noise=0.2)[0] == on()
    assert ranked({on(): 1, on("b"): 1.2, on("a"): 0.97}) == [on("a"), on(), on("b")]


def test_fewer_knobs_win_unless_more_are_clearly_faster():
    assert ranked({on(): 2, on("a", "b"): 0.995, on("a"): 1})[0] == on("a")
    assert ranked({on(): 2, on("a", "b"): 0.97, on("a"): 1})[0] == on("a", "b")


def test_without_a_passing_baseline_the_fastest_ships():
    assert ranked({on("a"): 2, on("b"): 1}) == [on("b"), on("a")]


def test_near_ties_join_only_as_far_as_there_is_time():
    outcomes = passed({on(): 2, on("a"): 1, on("b"): 1.02, on("c"): 1.04})
    counts = [len(finalists(SPACE, outcomes, 1, 0.03, further)) for further in (0.9, 1, 5)]
    assert counts == [2, 3, 4]

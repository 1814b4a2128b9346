import pytest
from search_rig import axis, drive

from planforge.errors import ConfigError
from planforge.routes.space import Space
from planforge.search.strategies import start
from planforge.search.strategy import Outcome

SPACE = Space([axis("tile", values=("s", "m", "l")), axis("fold"), axis("pack")])


def built(name, latencies, inaccurate=()):
    def build(route):
        status = "inaccurate" if repr(route) in inaccurate else "passed"
        return Outcome(status, latencies.get(repr(route), 20))

    return [repr(route) for route in drive(name, SPACE, build)]


def test_fast_changes_one_knob_at_a_time_from_the_right():
    assert built("fast", {}) == ["default", "pack=on", "fold=on", "tile=m", "tile=l"]


def test_full_turns_the_last_knob_fastest():
    routes = built("full", {})
    assert routes[1:5] == ["pack=on", "fold=on", "fold=on pack=on", "tile=m"]
    assert len(routes) == 12


def test_mixed_takes_the_whole_lists_of_the_knobs_that_helped():
    assert built("mixed", {"tile=l": 15, "pack=on": 19})[5:] == ["pack=on tile=m", "pack=on tile=l"]


@pytest.mark.parametrize("inaccurate", ["default", "pack=on"])
def test_mixed_builds_only_on_routes_that_passed(inaccurate):
    assert len(built("mixed", {"tile=l": 15, "tile=m": 16, "pack=on": 19}, [inaccurate])) == 5


def test_mixed_fast_drops_the_weakest_knob_first():
    assert built("mixed-fast", {"tile=l": 17, "tile=m": 15, "pack=on": 16, "fold=on": 18})[5:] == [
        "fold=on pack=on tile=m",
        "pack=on tile=m",
        "fold=on tile=m",
        "fold=on pack=on",
    ]


def test_random_is_seeded_and_ends_with_the_space():
    one, same, other = (
        list(drive("random", SPACE, lambda _: Outcome("passed", 1), seed)) for seed in (1, 1, 2)
    )
    assert one == same != other
    assert set(one) == set(SPACE.routes())


def test_an_unknown_search_is_refused_at_once():
    with pytest.raises(ConfigError, match="did you mean mixed-fast"):
        start("mixed_fast", SPACE, 0, None)

import json

import pytest

from planforge.errors import PlanforgeError
from planforge.routes.space import Space
from planforge.routes.trtexec import join_route_file, parse_expression, read_knobs, spell
from support.tensorrt11 import DATABASE

KNOBS = read_knobs(DATABASE)


def test_open_knobs_have_no_values():
    assert [(knob.name, knob.layer, knob.values) for knob in KNOBS] == [
        ("-fold", "compiler", ("on", "off")),
        ("-tile:size", "compiler", ("s", "m", "l")),
        ("-depth", "compiler", ()),
        ("-lanes", "compiler", ()),
    ]
    assert read_knobs("") == ()


@pytest.mark.parametrize("text", ["{", "[]", '{"tuner_options": [3]}', '{"tuner_options": {}}'])
def test_a_malformed_database_is_explained(text):
    with pytest.raises(PlanforgeError, match="knob database cannot be read"):
        read_knobs(text)


def test_an_incomplete_entry_costs_only_itself():
    database = json.loads(DATABASE)
    del database["tuner_options"][0]["default_value"]
    assert read_knobs(json.dumps(database)) == KNOBS[1:]


def test_an_integer_knob_takes_only_a_number_in_a_config():
    assert KNOBS[2].read("key", -3) == "-3"
    with pytest.raises(PlanforgeError, match="whole number"):
        KNOBS[2].read("key", "banana")


def test_a_list_starts_at_the_default_and_a_fixed_value_at_itself():
    space = Space(parse_expression(" -tile:size=[ l |\ts|]  -depth=9 -fold=[off]", KNOBS))
    assert spell(space.values(space.baseline)) == "-tile:size=m -depth=9 -fold=on"
    assert [axis.alternatives for axis in space.axes.values()] == [("l", "s"), (), ("off",)]


@pytest.mark.parametrize(
    ("token", "problem"),
    [
        ("-fold", "no `=`"),
        ("-flod=on", "did you mean -fold"),
        ("-fold=Off", "no value 'Off'"),
        ("-tile:size=[s,l]", "separate values"),
        ("-tile:size=[s|l", "close the list"),
        ("-tile:size=s[l]", "before the"),
        ("-tile:size=[s]l", "after the"),
        ("-tile:size=[s|...]", "cannot hold"),
        ("-tile:size=[|]", "list is empty"),
        ("-tile:size=[s|l|s]", "listed twice"),
        ("-depth=[1|2]", "open knob"),
        ("-depth=int32_t", "is a type"),
        ("-depth=int", "is a type"),
        ("-depth=banana", "whole number"),
        ("-depth=", "one word"),
        ("-lanes=8", "named twice"),
    ],
)
def test_an_error_names_the_token_and_a_fix(token, problem):
    with pytest.raises(PlanforgeError, match=problem) as caught:
        parse_expression(f"-lanes=4 {token}", KNOBS)
    assert repr(token) in str(caught.value)
    assert "\nFix: " in str(caught.value)


def test_a_route_file_may_come_from_windows_and_have_comments():
    text = "\ufeff# sizes\r\n-tile:size=[s|l]  # not m\r\n\r\n-depth=x#1\r\n"
    assert join_route_file(text) == "-tile:size=[s|l] -depth=x#1"
    with pytest.raises(PlanforgeError, match="empty"):
        parse_expression(join_route_file("# nothing\n"), KNOBS)

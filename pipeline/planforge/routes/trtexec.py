"""TensorRT's knob database, and build routes in trtexec's syntax."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping

from planforge.errors import PlanforgeError, choices
from planforge.routes.knob import Knob
from planforge.routes.space import Axis

_FORM = "write -knob=value or -knob=[one|two]"
_INTEGER = r"u?int(\d+_t)?"  # how the database describes some open knobs
_FIELDS = ("option", "allowed_values", "default_value")


def read_knobs(database_json: str) -> tuple[Knob, ...]:
    """From `all_build_routes`, which is empty on a runtime that has no compiler knobs."""
    if not database_json.strip():
        return ()
    try:
        database = json.loads(database_json.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        raise _bad_database(f"it is not JSON ({error})") from None
    entries = database.get("tuner_options") if isinstance(database, dict) else None
    if not isinstance(entries, list):
        raise _bad_database("it has no `tuner_options` list")
    # trtexec skips an entry that lacks a field, so one such must not cost all the others.
    knobs = tuple(_knob(entry) for entry in entries if _is_complete(entry))
    if entries and not knobs:
        raise _bad_database(f"no entry of `tuner_options` has all of {', '.join(_FIELDS)}")
    return knobs


def parse_expression(text: str, knobs: Iterable[Knob]) -> list[Axis]:
    """One axis a token. A list starts at the database's default, even if it omits that value."""
    known = {knob.name: knob for knob in knobs}
    if not text.strip():
        raise PlanforgeError(f"The route expression is empty.\nFix: {_FORM}.")
    axes: dict[str, Axis] = {}
    for token in _tokens(text):
        name, equals, written = token.partition("=")
        if not equals:
            raise _bad_token(token, "it has no `=`.", f"{_FORM}, with no space around `=`.")
        if name not in known:
            fix = choices(name, known) if known else "use a TensorRT that has compiler knobs."
            raise _bad_token(token, f"there is no knob {name!r}.", fix)
        axis = _axis(token, known[name], written)
        if name in axes:
            raise _bad_token(token, f"{name} is named twice.", "keep one of the two.")
        axes[name] = axis
    return list(axes.values())


def join_route_file(text: str) -> str:
    """The expression in a route file. A comment starts at a `#` that begins a word."""
    lines = text.removeprefix("\ufeff").splitlines()
    kept = (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)
    return " ".join(line for line in kept if line)


def spell(values: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def _is_complete(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in _FIELDS)


def _knob(fields: Mapping[str, str]) -> Knob:
    listed = re.search(r"\[(.*)\]", fields["allowed_values"])
    values = _items(listed[1]) if listed and "..." not in listed[1] else ()
    described = str(fields.get("help", ""))
    is_integer = bool(re.fullmatch(_INTEGER, fields["allowed_values"].rpartition("=")[2].strip()))
    name, default = fields["option"], fields["default_value"]
    return Knob(name, "compiler", default, values, described, is_integer=is_integer)


def _tokens(text: str) -> Iterator[str]:
    """Only a space outside brackets separates, so an unclosed bracket takes all the rest."""
    depth, token = 0, ""
    for character in text:
        if character == " " and not depth:
            if token:
                yield token
            token = ""
        else:
            depth = max(0, depth + (character == "[") - (character == "]"))
            token += character
    if token:
        yield token


def _items(listed: str) -> tuple[str, ...]:
    return tuple(filter(None, (item.strip(" \t") for item in listed.split("|"))))


def _axis(token: str, knob: Knob, written: str) -> Axis:
    listed = re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", written, re.DOTALL)
    values = _list(token, knob, *listed.groups()) if listed else (written,)
    for value in values:
        if knob.values and value not in knob.values:
            problem = f"{knob.name} has no value {value!r}."
            raise _bad_token(token, problem, _fix(value, knob))
        if not knob.values and re.fullmatch(_INTEGER, value):
            raise _bad_token(token, f"{value} is a type, not a value.", "write a number.")
        # trtexec lets these through, and TensorRT then builds the default without a word.
        if not knob.values and (value.split() != [value] or "[" in value):
            raise _bad_token(token, "a value is one word.", f"write {knob.name}={knob.default}.")
        if knob.lacks_a_number(value):
            problem = f"{knob.name} takes a whole number."
            raise _bad_token(token, problem, f"write one, as in {knob.name}={knob.default}.")
    start = knob.default if listed else written
    return Axis(knob, values, start, start)


def _list(token: str, knob: Knob, before: str, inside: str, after: str) -> tuple[str, ...]:
    values = _items(inside)
    if before:
        raise _bad_token(token, f"{before!r} comes before the `[`.", "remove it.")
    if after:
        raise _bad_token(token, f"{after!r} comes after the `]`.", "remove it, or add a space.")
    if "..." in inside:
        raise _bad_token(token, "a list cannot hold `...`.", "write out the values.")
    if not values:
        raise _bad_token(token, "the list is empty.", "list a value, or remove the knob.")
    for value in values:
        if values.count(value) > 1:
            raise _bad_token(token, f"{value!r} is listed twice.", "list it once.")
    if not knob.values:
        problem = f"{knob.name} is an open knob, which takes no list."
        raise _bad_token(token, problem, f"give it one value, as in {knob.name}={values[0]}.")
    return values


def _fix(value: str, knob: Knob) -> str:
    if "[" in value:
        return "close the list with `]`."
    if "\t" in value or "\n" in value:
        return "separate knobs with spaces."
    return "separate values with `|`." if "," in value else choices(value, knob.values)


def _bad_token(token: str, problem: str, fix: str) -> PlanforgeError:
    return PlanforgeError(f"In the route expression, {token!r}: {problem}\nFix: {fix}")


def _bad_database(problem: str) -> PlanforgeError:
    fix = "give the whole text of TensorRT's `IBuilderConfig.all_build_routes`."
    return PlanforgeError(f"The knob database cannot be read: {problem}.\nFix: {fix}")

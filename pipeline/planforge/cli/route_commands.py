"""The `knobs` and `routes` commands."""

import contextlib
import fnmatch
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from planforge.errors import PlanforgeError, choices
from planforge.routes import trtexec
from planforge.routes.knob import Knob
from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search import strategies
from planforge.search.strategy import Outcome

TargetOption = Annotated[str, typer.Option(help="The project's target.")]
_WITHOUT_TIMINGS = ("fast", "full")


def knobs(
    pattern: Annotated[str, typer.Argument(help="Part of a name, or a pattern with *.")] = "",
    target: TargetOption = "main",
    backend: Annotated[
        str | None, typer.Option(help="A backend, instead of the project's.")
    ] = None,
    python: Annotated[str | None, typer.Option(help="The interpreter that has it.")] = None,
) -> None:
    """List the runtime's knobs with their values and defaults."""
    from planforge.cli.display import print_table
    from planforge.project.inspection import live_knobs

    rows = [
        (
            k.name,
            k.layer,
            k.default,
            " ".join(k.values) or "(open)",
            _space(k),
            k.unavailable or k.help,
        )
        for k in live_knobs(target, backend, python)
        if pattern in k.name or fnmatch.fnmatchcase(k.name, pattern)
    ]
    if not rows:
        raise PlanforgeError(f"no knob matches {pattern!r}. Leave the pattern out to see them all.")
    print_table(("knob", "layer", "default", "values", "space", ""), rows)


def _space(knob: Knob) -> str:
    return "quick" if knob.offer.quick else "thorough" if knob.offer.thorough else ""


def routes(
    expression: Annotated[
        list[str] | None, typer.Argument(help="In trtexec's syntax, after --.")
    ] = None,
    file: Annotated[Path | None, typer.Option(help="A route file instead.")] = None,
    database: Annotated[Path | None, typer.Option("--knobs", help="A saved knob database.")] = None,
    search: Annotated[str | None, typer.Option(help="fast or full.")] = None,
    count: Annotated[bool, typer.Option("--count", help="Print only how many there are.")] = False,
    target: TargetOption = "main",
) -> None:
    """List routes without building: an expression's, or those of the project's space."""
    given = expression is not None or file is not None or database is not None
    search = search or ("fast" if given else "full")
    if search not in _WITHOUT_TIMINGS:
        fix = choices(search, _WITHOUT_TIMINGS)
        raise PlanforgeError(
            f"the routes of --search {search} cannot be known before building: {fix}"
        )
    if expression and file:
        raise PlanforgeError("both an expression and --file were given. Give one.")
    if given:
        text = trtexec.join_route_file(_read(file)) if file else " ".join(expression or [])
        space = _expression_space(text, database, target)
    else:
        from planforge.project.inspection import project_space

        space = project_space(target)
    if count:
        print(_size(space) if search == "full" else sum(1 for _ in _routes(space, search)))
        return
    for route in _routes(space, search):
        print(trtexec.spell(space.values(route)))


def _read(path: Path) -> str:
    from planforge.data.formats.text_files import open_text

    with open_text(path) as stream:
        return stream.read()


def _expression_space(text: str, database: Path | None, target: str) -> Space:
    if database:
        known = list(trtexec.read_knobs(_read(database)))
    else:
        from planforge.project.inspection import live_knobs

        known = [knob for knob in live_knobs(target, None, None) if knob.layer == "compiler"]
    if not known:
        raise PlanforgeError(
            "the knob database is empty. Give one from TensorRT 11.1 with --knobs."
        )
    return Space(trtexec.parse_expression(text, known))


def _routes(space: Space, search: str) -> Iterator[Route]:
    if search == "full":
        yield from space.routes()
        return
    fast = strategies.start(search, space, 0, None)
    with contextlib.suppress(StopIteration):
        batch = next(fast)
        while True:  # its routes do not depend on how they fare
            yield from batch
            batch = fast.send([Outcome("refused")] * len(batch))


def _size(space: Space) -> int:
    """Independent knobs just multiply: 200 of them could never be listed."""
    tied = {name for axis in space.axes.values() if axis.when for name in (axis.name, *axis.when)}
    free = math.prod(len(axis.values) for axis in space.axes.values() if axis.name not in tied)
    return free * sum(1 for _ in Space([a for a in space.axes.values() if a.name in tied]).routes())

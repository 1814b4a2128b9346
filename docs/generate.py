"""Writes the references and the manual's marked tables: python docs/generate.py"""

import ast
import dataclasses
import inspect
import itertools
import json
import re
import types
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path

import typer

import planforge
from planforge.accuracy.score import Task
from planforge.accuracy.tasks.registry import TASKS
from planforge.backends.registry import BACKENDS
from planforge.cli.main import app
from planforge.config.schema import Settings
from planforge.io.records import plain
from planforge.precision.registry import PRECISIONS
from planforge.rewrites import registry as rewrites
from planforge.rewrites.rewrite import Rewrite

DOCS = Path(__file__).parent
INTRO = """# Config reference

Each section is a folder of `conf/`. To change a key, edit the file that `conf/config.yaml` picks
there, or [override it](projects.md#changing-a-setting) for one run:

```sh
dvc exp run -S ++set.data.calibration_samples=256
```

`NAME` stands for a name of your own. This page is written by `docs/generate.py`.
"""
REFERENCE = """# Commands and Python API

`planforge COMMAND --help` prints the same. This page is written by `docs/generate.py`.
"""
WORDS = {str: "text", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def descriptions(kind: type) -> dict[str, str]:
    body = ast.parse(inspect.getsource(kind)).body[0].body
    return {
        field.target.id: text.value.value
        for field, text in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def type_name(kind: typing.Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(type_name, arguments)))
    return "list" if origin in (list, tuple) else WORDS.get(kind, "mapping")


def default_of(field: dataclasses.Field[object]) -> str:
    made = (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )
    return "required" if made is dataclasses.MISSING else f"`{json.dumps(plain(made))}`"


def rows(key: str, kind: typing.Any) -> Iterator[str]:
    """The keys that lie within a value of this type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (dict, list):
        yield from rows(f"{key}.NAME" if origin is dict else f"{key}[]", arguments[-1])
    elif origin in (typing.Union, types.UnionType):
        for member in arguments:
            yield from rows(key, member)
    elif dataclasses.is_dataclass(kind):
        described, hints = descriptions(kind), typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            name, hint = f"{key}.{field.name.rstrip('_')}", hints[field.name]
            if field.name in described:
                text = described[field.name].replace("|", "\\|")
                yield f"| `{name}` | {type_name(hint)} | {default_of(field)} | {text} |"
            if name != "space.backends":  # its entries are those of space.knobs
                yield from rows(name, hint)


def config_page() -> str:
    lines = [INTRO]
    for group, kind in typing.get_type_hints(Settings).items():
        lines += [f"## {group}", "", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
        lines += [*rows(group, kind), ""]
    return "\n".join(lines)


def table(header: str, body: Iterable[Iterable[object]]) -> str:
    lines = [header, "|---" * (header.count("|") - 1) + "|"]
    return "\n".join([*lines, *(f"| {' | '.join(map(str, row))} |" for row in body)])


def command_section(name: str, command: typing.Any) -> Iterator[str]:
    """From the parameters themselves, as Typer's own layout changes between its versions."""
    usage, body = f"planforge {name}", []
    for one in command.params:
        is_option = one.param_type_name == "option"
        spelling = one.opts[0] if is_option else one.metavar or one.name.upper()
        if not is_option:
            usage += f" {spelling}" if one.required or "[" in spelling else f" [{spelling}]"
        is_unset = one.default in (None, "") or one.default is False
        default = "" if is_unset else f"`{one.default}`"
        body += [(f"`{spelling}`", "required" if one.required else default, one.help)] * bool(
            one.help
        )
    yield f"### planforge {name}\n\n```text\n{usage}\n```\n\n{command.help}\n"
    if body:
        yield table("| Argument | Default | Meaning |", body) + "\n"


def api_section(name: str, member: typing.Any) -> str:
    call = ""
    if inspect.isfunction(member):
        signature = inspect.signature(member)
        own = [
            p.replace(annotation=p.empty) for n, p in signature.parameters.items() if n != "self"
        ]
        call = f"```python\n{name}{inspect.Signature(own)}\n```\n\n"
    return f"### {name}\n\n{call}{inspect.getdoc(member)}\n"


def reference_page() -> str:
    lines = [REFERENCE, "## Commands\n"]
    for name, command in typer.main.get_command(app).commands.items():
        lines += command_section(name, command)
    lines.append("## Python\n")
    public = {name: getattr(planforge, name) for name in planforge.__all__}
    # Functions first, as they make the objects.
    for name, member in sorted(public.items(), key=lambda item: inspect.isclass(item[1])):
        if callable(member):
            lines.append(api_section(f"planforge.{name}", member))
        own = vars(member).items() if inspect.isclass(member) else ()
        lines += (api_section(f"{name.lower()}.{n}", m) for n, m in own if not n.startswith("_"))
    return "\n".join(lines)


def default_limit(task: type[Task]) -> str:
    if task.limit is None:
        return f"a `floor` of {task.floor:g}"
    return f"{task.limit}" + (
        f", or {task.labelled_limit} with labels" if task.labelled_limit else ""
    )


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def rewrite_row(kind: type[Rewrite]) -> tuple[str, ...]:
    offered = {n: [k.name for k in rewrites.knobs(b.dialect)] for n, b in BACKENDS.items()}
    having = [name for name, knobs in offered.items() if kind.name in knobs]
    where = "all" if len(having) == len(BACKENDS) else listed(having)
    return f"`{kind.name}`", where, "yes" if kind.exact else "no", kind.__doc__.splitlines()[0]


def tables() -> dict[str, str]:
    return {
        "knobs": table(
            "| Backend | Knobs |",
            (
                (f"`{name}`", listed(k.name for k in one.knobs if not k.unavailable))
                for name, one in BACKENDS.items()
            ),
        ),
        "rewrites": table(
            "| Knob | Backends | Exact | Does |", map(rewrite_row, rewrites.REWRITES)
        ),
        "precisions": table(
            "| Precision | Backends | What is written |",
            (
                (
                    f"`{name}`",
                    listed(
                        n
                        for n, b in BACKENDS.items()
                        if name in (*b.dialect.precisions, *b.dialect.on_request)
                    ),
                    one.help,
                )
                for name, one in PRECISIONS.items()
            ),
        ),
        "tasks": table(
            "| Metric | Score | Default limit |",
            (
                (f"`{name}`", task.__doc__.splitlines()[0], default_limit(task))
                for name, task in TASKS.items()
            ),
        ),
    }


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    made, marked = tables(), re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.S)
    return {
        page: marked.sub(lambda m: f"<!-- {m[1]} -->\n{made[m[1]]}\n<!-- end -->", page.read_text())
        for page in DOCS.glob("*.md")
    } | {DOCS / "config.md": config_page(), DOCS / "reference.md": reference_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")

"""A user's own Python, named as `package.module:name`."""

import ast
import contextlib
import importlib
import re
import runpy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from planforge.errors import ConfigError, PlanforgeError

_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_calls: list[None] = []  # one for each call into a user's code that has not returned


def check(key: str, import_path: str | None) -> None:
    if not _IMPORT_PATH.fullmatch(import_path or ""):
        raise ConfigError(
            key, import_path, "it is not an import path.", "write package.module:name."
        )


def load(key: str, import_path: str) -> Any:
    """The project's folder is searched first."""
    module, _, name = import_path.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        with _running():
            found = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except Exception as error:
        fix = "put the module in the project's folder or install it, and check the name."
        raise ConfigError(key, import_path, describe(error), fix) from None
    return found


def load_script(path: Path, name: str) -> Any:
    sys.path.insert(0, str(path.parent.absolute()))
    found = call(str(path), lambda: runpy.run_path(str(path))).get(name)
    if not callable(found):
        raise PlanforgeError(
            f"{path} defines no function `{name}`. Add one that yields the samples."
        )
    return found


def call(what: str, action: Callable[[], Any]) -> Any:
    """A failure in the user's code is theirs to mend, not a bug of ours."""
    try:
        with _running():
            return action()
    except Exception as error:
        raise PlanforgeError(f"{what} failed: {describe(error)}") from None


@contextlib.contextmanager
def _running() -> Iterator[None]:
    _calls.append(None)
    try:
        yield
    finally:
        _calls.pop()


def is_running() -> bool:
    """In any thread, as the user's code may start its own."""
    return bool(_calls)


def describe(error: Exception) -> str:
    trace, where = error.__traceback__, ""
    while trace is not None:
        file = trace.tb_frame.f_code.co_filename
        if not (file == __file__ or file.startswith("<") or "importlib" in file):
            where = f" ({Path(file).name}, line {trace.tb_lineno})"
        trace = trace.tb_next
    return f"{type(error).__name__}: {error}{where}"


def source_files(module: str, root: Path) -> list[Path]:
    """The files under `root` that importing `module` would run, found without running them."""
    found: dict[Path, None] = {}
    pending = [module]
    while pending:
        parts = pending.pop().split(".")
        for depth in range(1, len(parts) + 1):
            base = root.joinpath(*parts[:depth])
            for file in (base / "__init__.py", base.parent / f"{base.name}.py"):
                if file not in found and file.is_file():
                    found[file] = None
                    pending.extend(_imports(file, file.parent.relative_to(root).parts))
    return list(found)


def literals(file: Path) -> set[str]:
    """The strings in a source file that could be the path of a file."""
    values = (node.value for node in _nodes(file) if isinstance(node, ast.Constant))
    return {v for v in values if isinstance(v, str) and re.fullmatch(r"[^\n\0]+\.\w+", v)}


def _nodes(file: Path) -> Iterator[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError):  # the stage that imports it reports that
        yield from ast.walk(ast.parse(file.read_bytes()))


def _imports(file: Path, package: tuple[str, ...]) -> Iterator[str]:
    for node in _nodes(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            base = (*start, *filter(None, [node.module]))
            yield from (".".join((*base, alias.name)) for alias in node.names)

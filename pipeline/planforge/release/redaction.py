"""Keeping the building machine's paths, and users' secrets, out of a release."""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

# What is passed on to the user's own code, which is where tokens and passwords go.
_FREE_FORM = ("model.args", "data.loader_args")
# These hold the user's own text, or names of nodes and tensors, which often start with a slash.
_NAMES = re.compile(r"precision\.pin|gate\.|model\.outputs|data\.(mask|classes)|release\.metadata")
_PATH = re.compile(r"(?<![\w.:/~\])-])(?:/[^\s/'\"`:;,()\[\]<>]+){2,}/?")
_USUAL_ROOTS = frozenset("Users home mnt opt private root scratch srv tmp usr var".split())
_FILE_NAME = re.compile(r"\.[a-z][a-z0-9]{0,4}\.?$")
_URL_SECRETS = re.compile(r"(?<=://)[^\s/@]+@")


def portable_config(config: Any, key: str = "") -> Any:
    """Paths outside the project become file names. Free-form arguments keep only their names."""
    if key in _FREE_FORM:
        return dict.fromkeys(config, "<omitted>")
    if key == "backend.command":  # it names hosts and users, and may hold a password
        return config and "<omitted>"
    if isinstance(config, dict):
        return {n: portable_config(v, f"{key}.{n}" if key else n) for n, v in config.items()}
    if isinstance(config, list):
        return [portable_config(item, key) for item in config]
    if not isinstance(config, str) or _NAMES.match(key):
        return config
    is_outside = os.path.isabs(config) or config.startswith(("~", "../"))
    return PurePath(config).name if is_outside else _URL_SECRETS.sub("", config)


def portable_command(command: str, plugins: Iterable[str]) -> str:
    """Plugin libraries are named by the release's own copies, given as `plugins`."""
    copies = {PurePath(path).name: path for path in plugins}

    def words() -> Iterator[str]:
        for word in shlex.split(command):
            flag, _, value = word.partition("=")
            copy = copies.get(PurePath(value).name)
            yield f"{flag}={copy}" if copy else word

    return shlex.join(words())


@dataclass(frozen=True)
class Redactor:
    """For messages, which quote whatever a runtime or a reader had at hand."""

    folders: Collection[str]  # known ones, which may have spaces in their paths
    names: Collection[str]  # of nodes and tensors, which stay even if they look like paths

    def __call__(self, text: str) -> str:
        for folder in sorted(self.folders, key=len, reverse=True):
            if len(PurePath(folder).parts) > 2:  # a node could be named like a shorter one
                text = text.replace(f"{folder}/", "")
        return _PATH.sub(self._shorten, _URL_SECRETS.sub("", text))

    def _shorten(self, match: re.Match[str]) -> str:
        path = PurePath(match[0])
        root = path.parts[1]
        is_path = root in _USUAL_ROOTS or os.path.isdir(f"/{root}") or _FILE_NAME.search(path.name)
        return path.name if is_path and match[0] not in self.names else match[0]

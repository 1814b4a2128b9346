"""The further files that a user's own code reads, which only running it can show.

A result may only be cached under a slice that covers all that it was made from. DVC hashes a
stage's dependencies when the stage has ended, so the stage completes its own slice. It also lists
the paths, so that `compose` can write the same slice next time. Without that list, the stage runs
again; it is never taken from the cache by mistake.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from planforge import user_code
from planforge.io import digests, records
from planforge.project import file_audit, slices
from planforge.project.fact_cache import FactCache, stamp
from planforge.project.own_code import OwnCode, own_code
from planforge.project.user_files import UserFiles
from planforge.project.workspace import Workspace

_LIST = "reads.lock"
_ENTRY = "what the code reads"  # in a slice's `files`
_WRITTEN = "!"  # in the list, before a path that the code mentions because it writes there
_PRODUCTS = ("build", "releases", "dvc.lock", _LIST)


def recorded(
    workspace: Workspace, note: Callable[[str], None], stage: str, name: str = ""
) -> contextlib.AbstractContextManager[None]:
    """To run a stage in."""
    file, kind = workspace.slice(stage, name), slices.RUN_CODE.get(stage)
    code = own_code(slices.read_slice(kind, file)) if kind else None
    if code is None or not code.is_python:
        return contextlib.nullcontext()
    return CodeReads(workspace, UserFiles(workspace)).recording(code, file, note)


class CodeReads:
    def __init__(self, workspace: Workspace, files: UserFiles) -> None:
        self._workspace, self._files = workspace, files
        self._roots = (workspace.root.resolve(), workspace.home)
        # One goes with git, for clones. The other lasts as long as the journals that rely on it.
        self._lists = (workspace.root / _LIST, workspace.cache / _LIST)

    def completed(self, code: OwnCode, named: dict[str, str]) -> dict[str, str]:
        """`named`, the ids of the files that the config names, with an id of all the others."""
        named = {path: one for path, one in named.items() if path != _ENTRY}
        paths = {p for p in self._listed(code) if not p.startswith(_WRITTEN)}
        paths |= self._mentioned(code, named)
        ids = {path: self._id(path) for path in sorted(paths)}
        return named | ({_ENTRY: digests.of_value(ids)} if ids else {})

    @contextlib.contextmanager
    def recording(
        self, code: OwnCode, slice_file: Path, note: Callable[[str], None]
    ) -> Iterator[None]:
        content = json.loads(slice_file.read_bytes())
        sources = {str(root / p) for p in content["files"] for root in self._roots if _is_code(p)}
        with file_audit.recording(sources) as opened:
            try:
                yield
            finally:  # a failed search has journalled trials too
                read = self._remember(code, content["files"], opened)
        files = self.completed(code, content["files"])
        self._files.save()
        if any(stamp(path) != then for path, then in read.items()):
            files[_ENTRY] = "it changed while the stage ran"
        if files != content["files"]:
            records.write(slice_file, content | {"files": files})
            note(
                f"your code uses further files. Commit {_LIST} if it has changed, and run "
                "`dvc repro` once more before the next `dvc pull` or `dvc checkout`."
            )

    def _remember(
        self, code: OwnCode, named: dict[str, str], opened: file_audit.Opened
    ) -> dict[str, list[int] | None]:
        """Adds to the lists, as a run that reuses trials may not read everything again."""
        kept = {
            path: then
            for path, then in opened.read.copy().items()
            if not self._is_ours(Path(path)) and (then is None or os.path.exists(path))
        }
        mentioned = self._mentioned(code, named)
        written = {p for p in mentioned if str(self._absolute(p)) in opened.written - kept.keys()}
        whole = {Path(self._spelt(self._absolute(p))) for p in {*named, *mentioned - written}}
        spelt = {self._spelt(Path(path)) + "/" * path.endswith(os.sep) for path in kept}
        paths = {p for p in spelt if whole.isdisjoint((Path(p), *Path(p).parents))}
        paths |= self._listed(code) | {_WRITTEN + path for path in written}
        folders = {Path(p) for p in paths if p.endswith("/") and not self._holds_project(p)}
        paths = {
            p
            for p in paths
            if p.endswith("/") or Path(p).parent not in folders or _is_aside(Path(p))
        }
        for file in self._lists if paths else ():
            known = FactCache(file).entries
            if known.get(code.key) != sorted(paths):
                records.write(file, dict(sorted((known | {code.key: sorted(paths)}).items())))
        return {path: then for path, then in kept.items() if not path.endswith(os.sep)}

    def _listed(self, code: OwnCode) -> set[str]:
        return {path for file in self._lists for path in FactCache(file).get(code.key) or ()}

    def _mentioned(self, code: OwnCode, named: dict[str, str]) -> set[str]:
        """Paths in its arguments and its source: native code opens them without Python's notice."""
        paths = {
            text
            for text in code.texts
            if self._files.is_there(text) and not self._holds_project(text)
        }
        listed = self._listed(code)
        helpers = [path for path in listed if not os.path.isabs(path)]
        for source in filter(None, map(self._files.find, filter(_is_code, (*named, *helpers)))):
            for text in user_code.literals(source):
                for path in (text, self._spelt(source.absolute().parent / text)):
                    if not os.path.isdir(self._absolute(path)) and self._files.is_there(path):
                        paths.add(path)
        return {
            path
            for path in paths - named.keys()
            if _WRITTEN + path not in listed
            and not (self._is_ours(self._absolute(path)) or file_audit.is_system(path))
        }

    def _id(self, path: str) -> object:
        """A folder that was listed counts with its files, which native code may have read."""
        if not path.endswith("/"):
            return self._files.content_id(path)
        folder, by_name = self._absolute(path), self._holds_project(path)
        entries = sorted(folder.iterdir()) if folder.is_dir() else []
        return {
            entry.name: by_name or entry.is_dir() or self._files.content_id(str(entry))
            for entry in entries
            if not _is_aside(entry) and not (by_name and entry.name in _PRODUCTS)
        }

    def _absolute(self, path: str) -> Path:
        return Path(os.path.abspath(self._files.find(path) or self._roots[0] / path))

    def _spelt(self, path: Path) -> str:
        """As it would be written on a colleague's machine."""
        path = Path(os.path.normpath(path))
        root = next((root for root in self._roots if path.is_relative_to(root)), None)
        return (path.relative_to(root) if root else path).as_posix()

    def _holds_project(self, path: str) -> bool:
        return any(root.is_relative_to(self._absolute(path)) for root in self._roots)

    def _is_ours(self, path: Path) -> bool:
        inside = self._spelt(path).partition("/")[0]
        return inside in (*_PRODUCTS, ".git", ".dvc") or path.is_relative_to(self._workspace.cache)


def _is_aside(path: Path) -> bool:
    """These come and go in a folder, and count only if they are opened."""
    return path.name.startswith((".", "__pycache__")) or path.suffix == ".dvc"


def _is_code(path: str) -> bool:
    return path.endswith(".py")

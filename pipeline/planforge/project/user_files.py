"""Content ids of the user's own files.

They are not DVC dependencies, because which ones matter is known only after composing. The ids
are DVC's own MD5s, so a file that is present and one that is only a `.dvc` pointer agree.
"""

import hashlib
import json
import os
import posixpath
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import yaml

from planforge import user_code
from planforge.data.formats import listing
from planforge.data.settings import DataSettings
from planforge.errors import ConfigError, PlanforgeError
from planforge.io import digests
from planforge.locating import Locate
from planforge.project import fingerprints
from planforge.project.fact_cache import FactCache, stamp
from planforge.project.workspace import Workspace
from planforge.sources.settings import ModelSettings

# A file this fresh could change again without its timestamp changing.
_SETTLE_NS = 50_000_000


class UserFiles:
    def __init__(self, workspace: Workspace) -> None:
        self._roots = (workspace.root, workspace.home)
        self._facts = FactCache(workspace.cache / "files.json")

    def ids(self, named: Mapping[str, str]) -> dict[str, str]:
        """Path -> id, for config key -> path."""
        return dict(sorted((path, self._id(key, path)) for key, path in named.items()))

    def save(self) -> None:
        """Remembers the hashes, so that files that stay as they are need not be read again."""
        self._facts.save()

    def model_ids(self, settings: ModelSettings) -> dict[str, str]:
        """An ONNX file brings its side files, whatever it is called."""
        named = settings.local_files()
        ids = self.ids(named)
        for key, path in named.items():
            is_onnx = key == "model.twin" or settings.source == "onnx"
            if is_onnx and not ids[path].endswith(".dir"):
                ids |= {side: self._id(key, side) for side in self._side_files(path, ids[path])}
        return dict(sorted(ids.items())) | self.code_ids(settings.code())

    def data_ids(self, settings: DataSettings) -> dict[str, str]:
        """A table of image paths brings its images, and a script the modules that it imports."""
        ids = self.ids(settings.local_files()) | self.code_ids(settings.code())
        for key, path in () if settings.loader else settings.sample_paths().items():
            found, folder = self.find(path), posixpath.dirname(posixpath.normpath(path))
            memo = digests.of_value([path, ids[path], settings.columns, settings.format])
            if found and found.suffix == ".py":
                names = [
                    f.relative_to(found.parent).as_posix()
                    for f in user_code.source_files(found.stem, found.parent)
                ]
            elif (names := self._facts.get(memo)) is None and found:
                names = listing.referenced(found.absolute(), settings)
                self._facts.put(memo, names)
            for name in names or ():
                ids |= self.ids({f"a file that {key} names": posixpath.join(folder, name)})
        return ids

    def code_ids(self, named: Mapping[str, str]) -> dict[str, str]:
        """For config key -> import path: the project's files behind it, or a version."""
        ids: dict[str, str] = {}
        for key, import_path in named.items():
            module = import_path.partition(":")[0]
            found = [
                f.relative_to(r) for r in self._roots for f in user_code.source_files(module, r)
            ]
            for file in found:
                ids |= self.ids({key: file.as_posix()})
            if not found:
                ids[f"package {module}"] = fingerprints.installed_module(module)
        return ids

    def locator(self, ids: Mapping[str, str]) -> Locate:
        def locate(path: str) -> Path:
            found = self.find(path)
            if found is None:
                raise PlanforgeError(f"{path} is not here. Fetch it with `dvc pull {path}`.")
            if path in ids and self._content_id(found) != ids[path]:
                raise PlanforgeError(
                    f"{path} changed after the compose stage. Run `dvc repro` again."
                )
            return found

        for path in ids:
            if path.endswith(".py"):  # Python finds these itself
                locate(path)
        if str(self._roots[1]) not in sys.path:
            sys.path.append(str(self._roots[1]))
        return locate

    def find(self, path: str) -> Path | None:
        places = (root / os.path.expanduser(path) for root in self._roots)
        return next((place for place in places if os.path.exists(place)), None)

    def is_there(self, path: str) -> bool:
        """Whether any text names a file or a folder, or its DVC pointer."""
        return bool(self.find(path) or self.find(f"{path}.dvc"))

    def content_id(self, path: str) -> str | None:
        own = self._roots[0] / os.path.expanduser(path)
        if not os.path.exists(own) and os.path.isfile(pointer := Path(f"{own}.dvc")):
            try:
                return str(yaml.safe_load(pointer.read_bytes())["outs"][0]["md5"])
            except (yaml.YAMLError, LookupError, TypeError):
                raise PlanforgeError(f"{pointer} names no MD5. Run `dvc pull {path}`.") from None
        found = self.find(path)
        return self._content_id(found) if found and (found.is_file() or found.is_dir()) else None

    def _id(self, key: str, path: str) -> str:
        if found := self.content_id(path):
            return found
        fix = "correct the path, which is relative to the project, or fetch it with `dvc pull`."
        raise ConfigError(key, path, "there is no such file or folder.", fix)

    def _content_id(self, path: Path) -> str:
        if not path.is_dir():
            return self._md5(path)
        files = sorted(
            (f.relative_to(path).as_posix(), f) for f in listing.walk(path) if f.is_file()
        )
        entries = [{"md5": self._md5(file), "relpath": name} for name, file in files]
        return hashlib.md5(json.dumps(entries).encode(), usedforsecurity=False).hexdigest() + ".dir"

    def _md5(self, file: Path) -> str:
        key, now = str(file.absolute()), stamp(file)
        remembered = self._facts.get(key)
        if remembered and remembered[0] == now:
            return str(remembered[1])
        md5 = digests.of_file(file, "md5")
        if now and time.time_ns() - now[2] > _SETTLE_NS:
            self._facts.put(key, [now, md5])
        return md5

    def _side_files(self, path: str, content_id: str) -> list[str]:
        found, own = self.find(path), self._roots[0] / Path(path).expanduser()
        key = f"side files of {content_id}"
        if self._facts.get(key) is None and found and self._content_id(found) == content_id:
            self._facts.put(key, _side_files_of(found))
        names = self._facts.get(key)
        if names is None:  # only the pointer is here, so go by the names that exporters use
            usual = (f"{own.name}.data", f"{own.name}_data", f"{own.stem}.data")
            names = [name for name in usual if own.with_name(f"{name}.dvc").is_file()]
        return [posixpath.join(posixpath.dirname(path), name) for name in names]


def _side_files_of(model: Path) -> list[str]:
    if b"location" not in model.read_bytes():  # the key under which ONNX names one
        return []
    from planforge.graph import files  # slow to import

    return files.side_files(files.load(model))

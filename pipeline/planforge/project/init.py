"""Making a folder a project."""

import contextlib
import io
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ruamel.yaml import YAML

from planforge.config.compose import Composer, assign, template_folder
from planforge.config.params import TAKE_MAPPINGS, Overrides
from planforge.data import frozen_inputs
from planforge.data.formats import listing
from planforge.data.formats.readers import Reader
from planforge.data.sample import Sample
from planforge.data.settings import DataSettings
from planforge.errors import PlanforgeError
from planforge.graph import cleanup, default_inputs, files, interface
from planforge.graph.reference import Reference
from planforge.project import commands, interface_choice, proposal, size_ranges
from planforge.project.composing import Project
from planforge.project.workspace import Workspace
from planforge.shapes.signature import Signature

_OWN = "own"  # the name of the config files that describe the user's model and data
_IGNORED = {".gitignore": ("/build/", "/releases/", "/.planforge/"), ".dvcignore": ("__pycache__",)}
# Each holds settings that cannot be merged with someone else's file of that name.
_MARKERS = {
    "dvc.yaml": "planforge-stage",
    "params.yaml": "targets",
    "conf/config.yaml": "precision",
}


@dataclass(frozen=True)
class Init:
    folder: Path
    model: Path | None
    data: Path | None
    overrides: Overrides
    note: Callable[[str], None]

    def run(self) -> None:
        """All is drafted and checked aside first, so an error leaves the folder untouched."""
        self._check_room()
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch)
            self._draft(draft)
            written = self._copy_missing(draft)
        self._track(written)

    def _check_room(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise PlanforgeError(f"{self.folder} is a file. Name a folder.")
        for path in (self.model, self.data):
            if path and not path.exists():
                raise PlanforgeError(f"{path} does not exist. Check the path.")
        present = [name for name in _MARKERS if (self.folder / name).exists()]
        for name in present:
            if _MARKERS[name] not in (self.folder / name).read_text(errors="replace"):
                raise PlanforgeError(
                    f"{self.folder / name} exists and is not planforge's, so nothing was written. "
                    f"Give planforge a subfolder: `planforge init {self.folder / 'engine'}`."
                )
        if present and (self.model or self.data or str(self.overrides)):
            raise PlanforgeError(
                f"{self.folder} is a project already, and init overwrites nothing. "
                "Edit its conf/ and params.yaml instead."
            )

    def _draft(self, draft: Path) -> None:
        template = template_folder()
        shutil.copytree(template / "conf", draft / "conf", copy_function=shutil.copyfile)
        for name in ("dvc.yaml", "params.yaml"):
            shutil.copyfile(template / name, draft / name)
        groups = self._describe_own(draft) | self.overrides.groups
        settings = Composer(draft / "conf").settings(replace(self.overrides, groups=groups))
        if settings.data.path and (template / settings.data.path).is_relative_to(
            template / "examples"
        ):
            shutil.copytree(
                template / "examples", draft / "examples", copy_function=shutil.copyfile
            )
        interface_choice.allow_packing(draft, self.folder, settings, self.overrides, self.note)
        if settings.backend.name == "auto":
            # Written down, so that a broken driver in CI cannot ship a CPU model.
            groups["backend"] = Project(Workspace(draft)).target(settings).host.info.platform.name
            self.note(f"backend: {groups['backend']}, the first that works here")
            shutil.rmtree(draft / ".planforge", ignore_errors=True)
        config = draft / "conf" / "config.yaml"
        text = config.read_text()
        for group, name in groups.items():
            text = re.sub(rf"(?m)^(  - {group}:) \S+", rf"\1 {name}", text)
        config.write_text(text)
        self._save_values(draft / "params.yaml")

    def _describe_own(self, draft: Path) -> dict[str, str]:
        def write(group: str, text: str) -> None:
            (draft / "conf" / group / f"{_OWN}.yaml").write_text(text, encoding="utf-8")
            groups[group] = _OWN

        groups: dict[str, str] = {}
        signature, frozen = _interface(self.model) if self.model else (None, ())
        if self.data:
            kind = self._survey(self.data)
            path = proposal.project_path(self.data, self.folder)
            write("data", proposal.data_config(path, kind, signature, self._tokenizer()))
            if kind == "images":
                self.note("check the resizing and normalization in conf/data/own.yaml")
        if not (self.model and signature):
            return groups
        location = proposal.project_path(self.model, self.folder)
        write("model", proposal.model_config(location, signature))
        if not self.data:
            write("data", proposal.random_data_config(signature))
            self.note("no --data was given, so conf/data/own.yaml uses random inputs")
        write("profile", "{}\n")
        values = tuple(pair for pair in self.overrides.values if pair[0][0] != "profile")
        data = (
            Composer(draft / "conf")
            .settings(Overrides(groups | self.overrides.groups, values))
            .data
        )
        reader = Reader(data, self._locate, signature)
        paths = data.sample_paths().values() or [None]

        def samples() -> Iterator[Sample]:
            return (sample for path in paths for sample in reader.read(path))

        given = {n for s in samples() for n in frozen_inputs.set_by(s, frozen)} if frozen else ()
        if overridden := sorted(given):
            signature, _ = _interface(self.model, overridden)
            reader = replace(reader, signature=signature)
            listed = f"overridden_inputs: [{', '.join(map(proposal.quoted, overridden))}]\n"
            write("model", proposal.model_config(location, signature) + listed)
        longest = data.tokenizer.max_length if data.tokenizer.path or data.tokenizer.repo else 0
        ranges = size_ranges.propose(signature, samples(), Reference(self.model), longest)
        write("profile", proposal.profile_config(signature, ranges))
        return groups

    def _survey(self, data: Path) -> str:
        given = {keys[1]: v for keys, v in self.overrides.values if keys[0] == "data" and keys[1:]}
        if given.get("loader") or given.get("format") in ("arrays", "text", "images"):
            return str(given.get("format"))
        return listing.survey(data, DataSettings())[0]

    def _tokenizer(self) -> str | None:
        """Hugging Face's exporters save it beside the model, or one folder up."""
        folders = self.model.absolute().parents[:2] if self.model else ()
        found = (f / "tokenizer.json" for f in folders if (f / "tokenizer.json").is_file())
        return next((proposal.project_path(path, self.folder) for path in found), None)

    def _locate(self, path: str) -> Path:
        found = self.folder / Path(path).expanduser()
        if not found.exists():
            raise PlanforgeError(
                f"{found} does not exist. Paths in overrides start at the project."
            )
        return found

    def _save_values(self, path: Path) -> None:
        yaml, text = YAML(), io.StringIO()
        params = yaml.load(path)
        for keys, value in self.overrides.values:
            direct = keys[0] in TAKE_MAPPINGS and value is not None
            assign(params, keys if direct else ("set", *keys), value)
        if self.overrides.values:
            yaml.dump(params, text)
            path.write_text(text.getvalue(), encoding="utf-8")

    def _copy_missing(self, draft: Path) -> list[str]:
        written = []
        for file in sorted(path for path in draft.rglob("*") if path.is_file()):
            name = file.relative_to(draft).as_posix()
            if (self.folder / name).exists():
                if (self.folder / name).read_bytes() != file.read_bytes():
                    self.note(f"kept your {name}")
                continue
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, self.folder / name)
            written.append(name)
        return written

    def _track(self, written: list[str]) -> None:
        folder = self.folder.resolve()
        new_repository = not _is_tracked_by_git(folder)
        if new_repository:
            commands.run("git", folder, "init", "--quiet")
        top = Path(commands.run("git", folder, "rev-parse", "--show-toplevel")).resolve()
        inside = [path for path in (folder, *folder.parents) if path.is_relative_to(top)]
        if not any((path / ".dvc").is_dir() for path in inside):
            commands.run("dvc", folder, "init", "--quiet", *([] if top == folder else ["--subdir"]))
            for option in ("core.analytics", "core.check_update"):
                commands.run("dvc", folder, "config", option, "false")
            written.append(".dvc/config")
        for name, patterns in _IGNORED.items():
            _append_missing(folder / name, patterns)
        if new_repository:  # `dvc exp` needs a commit. In the user's own repository, they make it.
            commands.run("git", folder, "add", "--", *written, *_IGNORED)
            try:
                commands.run("git", folder, "commit", "--quiet", "-m", "Start a planforge project")
            except PlanforgeError:
                self.note("git could not commit. Commit the new files before you use `dvc exp`.")


def _interface(path: Path, overridden: Collection[str] = ()) -> tuple[Signature, tuple[str, ...]]:
    """With the inputs that are frozen at their default values."""
    model = files.load(path)
    frozen = default_inputs.freeze(model, overridden)
    cleanup.normalize(model)
    return interface.signature(model), frozen


def _is_tracked_by_git(folder: Path) -> bool:
    """False outside a repository, and in a folder that the repository around it ignores."""
    try:
        commands.run("git", folder, "rev-parse", "--git-dir")
    except PlanforgeError:
        return False
    with contextlib.suppress(PlanforgeError):
        commands.run("git", folder, "check-ignore", "dvc.yaml")
        return False
    return True


def _append_missing(path: Path, patterns: tuple[str, ...]) -> None:
    content = path.read_bytes() if path.exists() else b""
    missing = [p.encode() for p in patterns if p.encode() not in content.splitlines()]
    if missing:
        gap = b"\n" if content and not content.endswith(b"\n") else b""
        path.write_bytes(content + gap + b"\n".join(missing) + b"\n")

"""Making a folder a project."""

import contextlib
import io
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ruamel.yaml import YAML

from planforge.config.compose import Composer, assign, template_folder
from planforge.config.params import TAKE_MAPPINGS, Overrides
from planforge.errors import PlanforgeError
from planforge.project import commands, interface_choice
from planforge.project.composing import Project
from planforge.project.onboarding import hub_overrides
from planforge.project.onboarding.drafted import Drafted
from planforge.project.onboarding.model_files import ModelFiles
from planforge.project.onboarding.own_configs import OwnConfigs
from planforge.project.workspace import CACHE, Workspace

_IGNORED = {".gitignore": ("/build/", "/releases/", f"/{CACHE}/"), ".dvcignore": ("__pycache__",)}
_DVC_CONFIG = "[core]\n    analytics = false\n    check_update = false\n"
# Each holds settings that cannot be merged with someone else's file of that name.
_MARKERS = {
    "dvc.yaml": "planforge-stage",
    "params.yaml": "targets",
    "conf/config.yaml": "precision",
}


@dataclass(frozen=True)
class Init:
    folder: Path
    model: str | Path | None
    data: Path | None
    overrides: Overrides
    note: Callable[[str], None]

    def run(self) -> None:
        """All is drafted and checked aside first, so an error leaves the folder untouched."""
        self._check_room()
        given = str(self.model) if self.model else None
        files, overrides = hub_overrides.settle(given, self.overrides, self.folder)
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch) / "project"
            replace(self, overrides=overrides)._draft(draft, files)
            # It holds the backends' probes, which take TensorRT over ten seconds to repeat.
            if (cache := draft / CACHE).exists():
                shutil.copytree(cache, self.folder / CACHE, dirs_exist_ok=True)
                shutil.rmtree(cache)
            written = self._copy_missing(draft)
        self._track(written)

    def _check_room(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise PlanforgeError(f"{self.folder} is a file. Name a folder.")
        if self.data and not self.data.exists():
            raise PlanforgeError(f"{self.data} does not exist. Check the path.")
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

    def _draft(self, draft: Path, files: ModelFiles | None) -> None:
        template = template_folder()
        shutil.copytree(template / "conf", draft / "conf", copy_function=shutil.copyfile)
        for name in ("dvc.yaml", "params.yaml"):
            shutil.copyfile(template / name, draft / name)
        own = OwnConfigs(self.folder, draft, self.overrides, Drafted(self.note))
        groups = own.write(files, self.data, draft.with_name("downloads")) | self.overrides.groups
        settings = Composer(draft / "conf").settings(replace(self.overrides, groups=groups))
        if settings.data.path and (template / settings.data.path).is_relative_to(
            template / "examples"
        ):
            shutil.copytree(
                template / "examples", draft / "examples", copy_function=shutil.copyfile
            )
        settings = interface_choice.allow_packing(
            draft, self.folder, own.signature, settings, self.overrides, self.note
        )
        if settings.backend.name == "auto":
            # Written down, so that a broken driver in CI cannot ship a CPU model.
            groups["backend"] = Project(Workspace(draft)).target(settings).host.info.platform.name
            self.note(f"backend: {groups['backend']}, the first that works here")
        own.fit_backend(
            groups["backend"] if settings.backend.name == "auto" else settings.backend.name
        )
        config = draft / "conf" / "config.yaml"
        text = config.read_text()
        for group, name in groups.items():
            text = re.sub(rf"(?m)^(  - {group}:) \S+", rf"\1 {name}", text)
        config.write_text(text)
        self._save_values(draft / "params.yaml")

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
            (folder / ".dvc" / "config").write_text(_DVC_CONFIG)
            written.append(".dvc/config")
        for name, patterns in _IGNORED.items():
            _append_missing(folder / name, patterns)
        if new_repository:  # `dvc exp` needs a commit. In the user's own repository, they make it.
            commands.run("git", folder, "add", "--", *written, *_IGNORED)
            try:
                commands.run("git", folder, "commit", "--quiet", "-m", "Start a planforge project")
            except PlanforgeError:
                self.note("git could not commit. Commit the new files before you use `dvc exp`.")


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

"""What `--model` names: an ONNX file, a folder, a hub repository, a file in one, or a timm name."""

import importlib.util
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planforge import hub
from planforge.data.formats import listing, text_files
from planforge.errors import PlanforgeError, choices

_URL = re.compile(r"^(https?://[^/]+/|hf://|hf[-_]hub:)")
_ON_HUB = re.compile(
    r"(?P<repo>[\w.-]+(/[\w.-]+)?)"
    r"(/(blob|resolve|tree)/(?P<branch>[^/]+))?"
    r"([/:](?P<file>[^@]+))?(@(?P<revision>.+))?"
)
_WEIGHTS = re.compile(r"(model.*\.safetensors|pytorch_model.*\.bin)")
_PROCESSOR, _PROCESSOR_PARTS = "preprocessor_config.json", "processor_config.json"
_DESCRIBING = ("tokenizer.json", _PROCESSOR, _PROCESSOR_PARTS, "modules.json", "config.json")


@dataclass(frozen=True)
class ModelFiles:
    """Those of a commit on the hub, or of a local folder."""

    name: str
    files: tuple[str, ...]
    fetch: Callable[[str], Path]
    commit: hub.Commit | None = None
    folder: Path | None = None
    named_onnx: str | None = None

    def json(self, name: str) -> Any:
        """{} for a file that is not there."""
        if name not in self.files:
            return {}
        try:
            with text_files.open_text(self.fetch(name)) as stream:
                content = json.load(stream)
        except (ValueError, RecursionError) as error:
            raise PlanforgeError(f"{name} of {self.name} is not JSON: {error}.") from None
        if not isinstance(content, list if name == "modules.json" else dict):
            raise PlanforgeError(f"{name} of {self.name} holds no settings. Save it again.")
        return content

    def processor(self, *parts: str) -> dict[str, Any]:
        """Transformers 5 saves a processor's parts in one file, and reads that one first."""
        nested = self.json(_PROCESSOR_PARTS)
        found = [nested[part] for part in parts if nested.get(part)]
        return dict(found[0] if found else self.json(_PROCESSOR))

    @property
    def pretrained(self) -> tuple[str, dict[str, Any]]:
        """The arguments of `from_pretrained`."""
        if self.commit:
            return self.commit.repo, {"revision": self.commit.revision, "trust_remote_code": False}
        return str(self.folder), {"trust_remote_code": False}

    def graph(self, library: str) -> str | None:
        """The ONNX file to build from, or None for the weights, which `library` exports."""
        has_weights = "config.json" in self.files and any(map(_WEIGHTS.fullmatch, self.files))
        if self.named_onnx or (has_weights and is_installed("torch", library)):
            return self.named_onnx
        graphs = [name for name in self.files if name.lower().endswith(".onnx")]
        usual = [name for name in ("model.onnx", "onnx/model.onnx") if name in graphs]
        if usual or len(graphs) == 1:
            return (usual or graphs)[0]
        if graphs:
            raise PlanforgeError(
                f"{self.name} has several ONNX files: {', '.join(graphs[:20])}. Name one, as in "
                f"--model {self.name}/{graphs[0]}"
            )
        if has_weights:
            raise PlanforgeError(
                f"{self.name} has PyTorch weights and no ONNX file, and exporting them needs torch "
                f"and {library}. Install the `torch` extra."
            )
        raise PlanforgeError(
            f"{self.name} has neither an ONNX file, nor a config.json beside model.safetensors. "
            "Export the model to ONNX, or see model.source=torch."
        )


def is_installed(*modules: str) -> bool:
    return all(importlib.util.find_spec(module) for module in modules)


def find(given: str, revision: str | None) -> ModelFiles:
    path = Path(given).expanduser()
    if os.path.exists(path):
        if revision:
            raise PlanforgeError(f"{given} is no repository, so it has no revision {revision}.")
        return _local(path)
    name = _URL.sub("", given).rstrip("/")
    parts = _ON_HUB.fullmatch(name)
    first = name.partition("/")[0]
    if parts is None or not first.strip(".") or parts["repo"].lower().endswith(".onnx"):
        raise PlanforgeError(f"{given} does not exist. Check the path.")
    if parts["file"] and name == given and os.path.isdir(first):  # a path with a slip in it
        raise PlanforgeError(f"{given} does not exist. Check the path.")
    repo = parts["repo"] if "/" in parts["repo"] else _timm_repository(parts["repo"])
    commit = hub.resolve(repo, revision or parts["revision"] or parts["branch"])
    if parts["file"] and parts["file"] not in commit.files:
        graphs = [file for file in commit.files if file.endswith(".onnx")]
        fix = choices(parts["file"], graphs) if graphs else "name the repository alone."
        raise PlanforgeError(f"{commit.repo} has no file {parts['file']}.\nFix: {fix}")

    def fetch(file: str) -> Path:
        return hub.download(commit.repo, commit.revision, file)

    return ModelFiles(commit.repo, commit.files, fetch, commit, named_onnx=parts["file"])


def _local(path: Path) -> ModelFiles:
    if path.is_dir():
        files = sorted(file.relative_to(path).as_posix() for file in listing.visible(path))
        return ModelFiles(str(path), tuple(files), path.joinpath, folder=path)
    # Hugging Face's exporters save the model's other files beside it, or one folder up.
    near = path.absolute().parents[:2]
    marks = ((near[0], _DESCRIBING), (near[-1], _DESCRIBING[:-1]))
    folder = next((f for f, names in marks if any((f / n).is_file() for n in names)), near[0])
    inner = folder.glob("[0-9]_*/*")  # the modules of sentence-transformers
    files = [file.relative_to(folder).as_posix() for file in (*folder.iterdir(), *inner)]
    own = path.absolute().relative_to(folder).as_posix()
    return ModelFiles(str(path), tuple(files), folder.joinpath, None, folder, own)


def _timm_repository(name: str) -> str:
    """A name without an owner is timm's, or else an old one that the hub still knows."""
    if not is_installed("timm", "torchvision"):
        return f"timm/{name}" if "." in name else name
    import timm

    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError as error:  # no such tag
        raise PlanforgeError(f"timm has no weights {name}: {error}") from None
    return str((config and config.hf_hub_id) or name)

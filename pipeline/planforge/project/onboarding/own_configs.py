"""The files of `conf/` that describe the user's own model and data."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from planforge.backends.registry import BACKENDS
from planforge.config.compose import Composer, assign
from planforge.config.params import Overrides
from planforge.data import frozen_inputs
from planforge.data.formats import listing, tables
from planforge.data.formats.readers import Reader
from planforge.data.sample import Sample
from planforge.data.settings import ColumnSettings, DataSettings
from planforge.errors import ConfigError, PlanforgeError
from planforge.graph.reference import Reference
from planforge.project.onboarding import box_labels, proposal, size_ranges, task_choice
from planforge.project.onboarding.drafted import Drafted
from planforge.project.onboarding.model_files import ModelFiles
from planforge.project.onboarding.model_reading import ModelReader, ReadModel, read_graph
from planforge.project.onboarding.serving_batch import for_serving
from planforge.shapes.signature import Signature

_OWN = "own"  # the name of the files
_ONCE_REAL = ", once you have real samples and choose `gate: own` in conf/config.yaml"
_LONGEST_TEXT = 2048  # tokens. Validating a longer corner takes gigabytes.


@dataclass
class OwnConfigs:
    project: Path
    draft: Path  # where its files are written first
    overrides: Overrides
    found: Drafted

    def __post_init__(self) -> None:
        self.groups: dict[str, str] = {}
        self.signature: Signature | None = None
        self._spell: Callable[[Path], str] = functools.partial(
            proposal.project_path, project=self.project
        )

    def write(self, files: ModelFiles | None, data: Path | None, scratch: Path) -> dict[str, str]:
        """Returns the file to choose in each group."""
        if files is None:
            if data:
                self._write_data(data, None)
            return self.groups
        found = self.found
        reader = ModelReader(files, self._given("model"), found, self._spell, self._locate, scratch)
        model = reader.read()
        if not data and (path := self._given("data").get("path")):
            data = self._locate(str(path))
        is_random = not data and "data" not in self.overrides.groups
        task_choice.choose(reader, model)
        named = (self._given("gate").get("checks") or {}).keys() - {*found.checks, "map"}
        if "gate" in self.overrides.groups or named:
            found.checks = {}
        if is_random or not found.checks:  # other checks are about the model's own outputs
            found.model.pop("nms", None)
        for name, content in found.files.items():
            (self.draft / name).write_text(content, encoding="utf-8")
        if data:
            self._write_data(data, model.signature)
        else:
            self._write("data", proposal.random_data_config(model.signature, found.data))
            found.note("no --data was given, so conf/data/own.yaml uses random inputs")
        self._write_model(model.signature)
        try:
            self._write_profile(model)
        except ConfigError as error:
            if not (
                data and data.is_dir() and "classes" in found.data and error.key == "data.classes"
            ):
                raise
            self._without_class_names(data, model)
        if found.checks:
            # The file in which users write their checks must stay the one that counts.
            file = self.draft / "conf" / "gate" / f"{_OWN if is_random else 'default'}.yaml"
            file.write_text(proposal.gate_config(found.checks), encoding="utf-8")
            found.note(f"gate: {', '.join(found.checks)}" + _ONCE_REAL * is_random)
        return self.groups

    def fit_backend(self, name: str) -> None:
        """The backend is known last. Without NMS of its own, it leaves that to `predict`."""
        if (
            self.signature
            and name in BACKENDS
            and not BACKENDS[name].has_nms
            and self.found.model.pop("nms", None)
        ):
            self._write_model(self.signature)

    def _write_model(self, signature: Signature) -> None:
        self.signature = signature
        self._write("model", proposal.model_config(signature, self.found.model))

    def _write(self, group: str, text: str) -> None:
        (self.draft / "conf" / group / f"{_OWN}.yaml").write_text(text, encoding="utf-8")
        self.groups[group] = _OWN

    def _given(self, group: str) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for keys, value in self.overrides.values:
            if keys[0] == group and keys[1:]:
                assign(given, keys[1:], value)
        return given

    def _write_data(self, data: Path, signature: Signature | None) -> None:
        found, given = self.found, self._given("data")
        if "detection" in found.checks:
            data, labels = (data, None) if "annotations" in given else box_labels.find(data)
            found.data |= {"annotations": self._spell(labels)} if labels else {}
            if labels or given.get("annotations"):
                found.checks = {"map": found.checks["detection"]}
        if given.get("loader") or given.get("format") in ("arrays", "text", "images", "audio"):
            kind = str(given.get("format"))
        elif "map" in found.checks:
            kind = "images"
        else:
            kind = listing.survey(data, DataSettings())[0]
            if "audio" in found.data and kind in ("table", "text"):
                kind = found.data["format"] = "audio"
        if "answers" in found.checks and kind == "table" and _has_contexts(data):
            found.data["columns"] = {"pair": "context"}
        if kind == "images" and "image" not in found.data:
            found.note("check the resizing and normalization in conf/data/own.yaml")
        self._write("data", proposal.data_config(self._spell(data), kind, signature, found.data))

    def _without_class_names(self, data: Path, model: ReadModel) -> None:
        """For folders of images that are named otherwise than the model's classes."""
        if listing.survey(data, DataSettings())[0] == "images" and "map" not in self.found.checks:
            self.found.data["ignore_labels"] = True
            self.found.note(
                f"the folders in {data} are not the model's classes, so they are no labels"
            )
            self._write_data(data, model.signature)
        self._write_profile(model)

    def _write_profile(self, model: ReadModel) -> None:
        self._write("profile", "{}\n")
        values = tuple(
            pair for pair in self.overrides.values if pair[0][0] not in ("profile", "gate")
        )
        groups = self.groups | self.overrides.groups
        settings = Composer(self.draft / "conf").settings(Overrides(groups, values))
        data = settings.data
        reader, has_groups = Reader(data, self._locate, model.signature), False

        def samples() -> Iterator[Sample]:
            nonlocal has_groups
            paths: list[str | None] = [*data.sample_paths().values()] or [None]
            for sample in (sample for path in paths for sample in reader.read(path)):
                has_groups = sample.rows[0].group is not None
                yield sample

        frozen = model.frozen
        given = {n for s in samples() for n in frozen_inputs.set_by(s, frozen)} if frozen else ()
        if given and model.graph:
            model = read_graph(model.graph, sorted(given))
            reader = replace(reader, signature=model.signature)
            self.found.model["overridden_inputs"] = sorted(given)
            self._write_model(model.signature)
        longest = data.tokenizer.max_length if data.tokenizer.path or data.tokenizer.repo else 0
        ranges = size_ranges.propose(
            model.signature, samples(), Reference(model.graph), min(longest, _LONGEST_TEXT)
        )
        if ranges and (preparation := reader.preparation()):
            ranges = size_ranges.for_any_item(
                ranges, model.signature, preparation, bool(model.graph)
            )
        ranges = for_serving(ranges, settings)
        self._write("profile", proposal.profile_config(model.signature, ranges))
        scores = self.found.checks.get("scores")
        if has_groups and scores and all(s.dims[1:] == (1,) for s in model.signature.outputs):
            self.found.checks["rank"] = {"output": scores["output"]}

    def _locate(self, path: str) -> Path:
        if path in self.found.files:
            return self.draft / path
        found = Path(os.path.normpath(self.project.resolve() / Path(path).expanduser()))
        if not found.exists():
            raise PlanforgeError(
                f"{found} does not exist. Paths in overrides start at the project."
            )
        return found


def _has_contexts(data: Path) -> bool:
    """Whether the table is laid out like SQuAD. For other tasks, a `context` is no second text."""
    table = listing.survey(data, DataSettings())[1][0]
    try:
        return bool(next(tables.read(table, ColumnSettings(pair="context")), None))
    except ConfigError:
        return False

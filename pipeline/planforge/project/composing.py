"""The compose stage: one checked, resolved slice for each stage."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from planforge.backends.registry import LOCAL_TOOLS, declared
from planforge.config.compose import Composer
from planforge.config.params import read_params
from planforge.config.schema import Settings
from planforge.data.formats import text_files
from planforge.errors import ConfigError, PlanforgeError
from planforge.io import folders, records
from planforge.project import fingerprints, slices
from planforge.project.backend_probe import Prober
from planforge.project.code_reads import CodeReads
from planforge.project.own_code import own_code
from planforge.project.user_files import UserFiles
from planforge.project.workspace import Workspace
from planforge.release.describing import Origin
from planforge.release.redaction import portable_config
from planforge.routes import trtexec
from planforge.routes.settings import resolve_options
from planforge.runtime.signed_envelope import read_public_key
from planforge.tuning.settings import TuneSettings
from planforge.tuning.target import Host, Target

_GRAPH_LIBRARIES = ("onnx", "onnx-ir", "onnxscript")


class BackendUnusable(ConfigError):
    pass


def _why_no_drafts(host: Host, tune: TuneSettings) -> str:
    if tune.builds_at_once == 1:
        return ""
    if not host.info.dialect.compiles:
        return f"{host.info.platform.name} has no build step to overlap."
    if host.other_devices or host.command or tune.executor != "local":
        return "it is for one GPU of this machine."
    return ""


def _software(stage: str, *libraries: str) -> slices.Software:
    return {"planforge": fingerprints.code(stage), **fingerprints.libraries(*libraries)}


class Project:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.params = read_params(workspace.root / "params.yaml")
        self._composer = Composer(workspace.root / "conf")
        self._prober = Prober(workspace.cache, fingerprints.code())
        self._files = UserFiles(workspace)

    def settings(self, target: str) -> Settings:
        return self._composer.settings(self.params.for_target(target))

    def target(self, settings: Settings) -> Target:
        backend = settings.backend
        found = self._prober.choose(backend)
        if found.problem or found.info is None:
            fix = "`planforge doctor` shows what works here. A named backend never falls back."
            raise BackendUnusable("backend", backend.name, found.problem, fix)
        platform, wanted = found.info.platform, backend.requires
        for key, required, present in (
            ("compute_capability", wanted.compute_capability, platform.compute_capability),
            ("version", wanted.version, platform.versions["runtime"]),
        ):
            if required is not None and str(required) != present:
                problem, fix = (
                    f"this machine has {present or 'no GPU'}.",
                    "build it on one that fits.",
                )
                raise BackendUnusable(f"backend.requires.{key}", required, problem, fix)
        own = {found.name: settings.space.backends.get(found.name, {})}
        target = Target(
            Host.of(found.info, backend),
            resolve_options(backend.options, found.info.knobs),
            tuple(backend.plugins),
            settings.profile,
            settings.precision,
            replace(
                settings.space, backends=own, expression=self._expression(settings), route_file=None
            ),
            settings.release.interface,
        )
        target.resolve_space(traits=None)
        return target

    def _expression(self, settings: Settings) -> str | None:
        """A route file's content goes into the slice, so editing it reruns the search."""
        path = settings.space.route_file
        if path is None:
            return settings.space.expression
        if settings.space.expression is not None:
            raise ConfigError("space.route_file", path, "space.expression is set too.", "keep one.")
        found = self._files.locator(self._files.ids({"space.route_file": path}))(path)
        return trtexec.join_route_file("".join(text_files.lines(found)))

    def compose(self, note: Callable[[str], None]) -> None:
        if overrides := str(self.params.overrides):
            note(f"overrides from params.yaml: {overrides}")
        written: dict[tuple[str, str], Any] = {}
        for name in self.params.exports:
            settings = self._composer.settings(self.params.for_export(name))
            written |= {(stage, name): s for stage, s in self._export_slices(settings).items()}
        unusable = []
        for name, (export, _) in self.params.targets.items():
            settings = self.settings(name)
            try:
                own = self._target_slices(export, settings, note, name)
            except BackendUnusable as error:
                # Other targets may still be built on this machine.
                unusable.append(f"target {name}: {error}")
                stages = ("calibrate", "tune", "validate", "serialize")
                own = dict.fromkeys(stages, slices.Unbuildable(unusable[-1]))
            written |= {(stage, name): content for stage, content in own.items()}
        if len(unusable) == len(self.params.targets):
            raise PlanforgeError("\n".join(unusable))
        for problem in unusable:
            note(problem)
        reads = CodeReads(self.workspace, self._files)
        with folders.atomic(self.workspace.slices) as folder:
            for (stage, name), content in written.items():
                code = own_code(content)
                more = {"files": reads.completed(code, content.files)} if code else {}
                records.write(folder / stage / f"{name}.json", replace(content, **more))
        self._files.save()

    def _export_slices(self, settings: Settings) -> dict[str, object]:
        model, data = settings.model, settings.data
        return {
            "export": slices.ExportSlice(
                model,
                data.image if "uint8" in model.input_types.values() else None,
                self._files.model_ids(model),
                _software("export", *_GRAPH_LIBRARIES, *model.libraries),
            ),
            "prepare": slices.PrepareSlice(
                data,
                self._files.data_ids(data),
                _software("prepare", *LOCAL_TOOLS, "tokenizers", "pillow", "soundfile", "soxr"),
            ),
        }

    def _target_slices(
        self, export: str, settings: Settings, note: Callable[[str], None], name: str
    ) -> dict[str, object]:
        target, tune = self.target(settings), settings.tune
        platform = target.host.info.platform
        chosen = " (chosen by backend=auto)" if settings.backend.name == "auto" else ""
        note(f"{name}: {platform.name} {platform.versions['runtime']} on {platform.device}{chosen}")
        settings.release.check()
        # Not an error yet: a clone without the key can still pull a release that is signed.
        if (variable := settings.release.signing_key_env) and not os.environ.get(variable):
            note(f"{name}: ${variable} is not set, so a new release cannot be signed and written")
        if tune.limits.device_memory_mb and not platform.compute_capability:
            key, problem = "tune.limits.device_memory_mb", f"{platform.name} uses no GPU."
            raise ConfigError(key, tune.limits.device_memory_mb, problem, "remove it.")
        if problem := _why_no_drafts(target.host, tune):
            raise ConfigError("tune.builds_at_once", tune.builds_at_once, problem, "remove it.")
        if settings.model.nms and not declared(platform.name).has_nms:
            fix = "set it to null, and `predict` suppresses the boxes instead."
            raise ConfigError("model.nms", "set", f"{platform.name} has no NMS.", fix)
        plugins = {f"backend.plugins.{index}": path for index, path in enumerate(target.plugins)}
        metrics = self._files.code_ids(settings.gate.code())
        software = {
            stage: _software(stage, *_GRAPH_LIBRARIES, *LOCAL_TOOLS)
            for stage in ("calibrate", "tune", "validate", "serialize")
        }
        return {
            "calibrate": slices.CalibrateSlice(
                export, settings.precision, target.host.info.dialect, software["calibrate"]
            ),
            "tune": slices.TuneSlice(
                export,
                target,
                tune,
                settings.gate,
                self._files.ids(plugins) | metrics,
                self._files.ids(tune.local_files()),
                software["tune"],
            ),
            "validate": slices.ValidateSlice(
                export,
                target.host,
                settings.gate,
                tune.deadline_seconds,
                metrics,
                software["validate"],
            ),
            "serialize": slices.SerializeSlice(
                settings.release,
                self._origin(settings, target, software["serialize"]),
                export,
                settings.gate,
                self._files.ids(settings.data.tokenizer_files()),
            ),
        }

    def _origin(self, settings: Settings, target: Target, software: slices.Software) -> Origin:
        config = portable_config(records.plain(replace(settings, space=target.space)))
        config["tune"]["from"] = config["tune"].pop("from_")
        info, key_id = target.host.info, None
        at_load = ("runtime",) if info.dialect.compiles else ("runtime", "builder")
        defaults = {k.name: k.default for k in info.knobs if k.layer in at_load}
        if path := settings.release.public_key:
            from planforge.release import signing  # it imports cryptography

            found = self._files.locator(self._files.ids({"release.public_key": path}))(path)
            key_id = signing.key_id(read_public_key(found))
        return Origin(config, software, defaults, key_id)

"""`config.pbtxt`, built as a message of Triton's own schema."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format

from planforge.backends import plugin_files
from planforge.backends.declaration import Served
from planforge.backends.registry import declared
from planforge.errors import PlanforgeError
from planforge.release.triton import batch_settings, tensors
from planforge.release.triton.own_settings import OwnSettings, read_settings
from planforge.release.triton.protobuf_schema import model_config
from planforge.runtime.manifest import Manifest

Note = Callable[[str], None]


def config_text(
    release: Path,
    manifest: Manifest,
    name: str,
    settings: Path | None,
    plugins: Sequence[Path],
    note: Note,
) -> str:
    """For the Triton backend that runs the engine's file itself."""
    backend = declared(manifest.backend.name)
    assert backend.triton
    own, is_plan = read_settings(settings), backend.dialect.compiles
    if is_plan:
        _check_plugins(release, manifest)
    signature = tensors.engine_signature(release, manifest)
    safe, most = tensors.batch_limits(signature, manifest.profiles)
    size = batch_settings.largest_batch(own, manifest.serving, safe, most)
    if size > safe:
        note(f"Batches above {safe} fit only some of the profiles, and fail at the others' shapes.")
    served = Served(
        manifest.backend.platform, manifest.knobs, manifest.profiles, plugins, size, note
    )
    content = {
        "name": name,
        "max_batch_size": size,
        "input": [tensors.describe(spec, size > 0, is_plan) for spec in signature.inputs],
        "output": [tensors.describe(spec, size > 0, is_plan) for spec in signature.outputs],
        **backend.triton(served),
    }
    if size > 1 and not own.schedules:
        obstacle = batch_settings.obstacle(manifest)
        if not tensors.takes_any_sum(manifest.profiles, size):
            obstacle = f"some batches of up to {size} fit no profile"
        if obstacle:
            start = " To keep them apart, start Triton with --disable-auto-complete-config."
            note(batch_settings.unbatched(obstacle) + start * is_plan)
        elif manifest.serving:
            content["dynamic_batching"] = batch_settings.dynamic_batching(manifest.serving)
    return merged_text(content, own, manifest, _loadable(manifest, size, note) if is_plan else [])


def merged_text(
    content: dict[str, Any], own: OwnSettings, manifest: Manifest, profiles: list[str]
) -> str:
    config = json_format.ParseDict(content, model_config().ModelConfig())
    config.MergeFrom(own.message)
    _place_instances(config, manifest, profiles)
    return str(text_format.MessageToString(config, use_short_repeated_primitives=True))


def _loadable(manifest: Manifest, size: int, note: Note) -> list[str]:
    """Triton cuts each profile off at max_batch_size, and fails to load if that leaves nothing."""
    found = []
    for index, profile in enumerate(manifest.profiles):
        if size and (least := max(r.min[0] for r in profile.shapes.values())) > size:
            note(
                f"Profile {profile.name!r} is left out: its batches start at {least}, "
                f"and max_batch_size is {size}."
            )
        else:
            found.append(str(index))
    if not found:
        raise PlanforgeError(f"no profile takes a batch of {size} or less. Raise max_batch_size.")
    return found


def _check_plugins(release: Path, manifest: Manifest) -> None:
    for file in (release / plugin for plugin in manifest.backend.plugins):
        if plugin_files.lists_its_plugins(file) and not plugin_files.registers_as_it_opens(file):
            raise PlanforgeError(
                f"Triton only opens a plugin library, and {file.name} registers nothing as it "
                "opens. Add REGISTER_TENSORRT_PLUGIN for each of its creators, and build again."
            )


def _place_instances(config: Any, manifest: Manifest, allowed: list[str]) -> None:
    """The user's groups keep their counts and GPUs, on the kind of device that was validated."""
    kinds, backend = model_config().ModelInstanceGroup, manifest.backend.name
    dialect = declared(backend).dialect
    kind = kinds.KIND_GPU if dialect.on_gpu else kinds.KIND_CPU
    if not config.instance_group:
        config.instance_group.add()
    for group in config.instance_group:
        if group.kind not in (kinds.KIND_AUTO, kind) or (group.gpus and not dialect.on_gpu):
            raise PlanforgeError(
                f"instance_group asks for another kind of device than {backend} was validated on. "
                f"Use {kinds.Kind.Name(kind)}, or build a target for that device."
            )
        group.kind = kind
        group.count = group.count or (manifest.serving.streams if manifest.serving else 1)
        for wrong in set(group.profile) - set(allowed):
            fix = f"Use {', '.join(allowed)}." if allowed else "Only plain plans take one."
            raise PlanforgeError(f"instance_group names profile {wrong!r}. {fix}")
        if not group.profile:
            group.profile.extend(allowed)

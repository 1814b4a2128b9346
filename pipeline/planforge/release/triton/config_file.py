"""`config.pbtxt`, built as a message of Triton's own schema."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format

from planforge.backends import plugin_files
from planforge.backends.declaration import Served
from planforge.backends.registry import BACKENDS, declared
from planforge.errors import PlanforgeError
from planforge.release.triton import tensors
from planforge.release.triton.protobuf_schema import model_config
from planforge.runtime.manifest import Manifest

_FROM_THE_ENGINE = ("name", "platform", "backend", "input", "output", "default_model_filename")


def config_text(
    release: Path,
    manifest: Manifest,
    name: str,
    settings: Path | None,
    plugins: Sequence[Path],
    note: Callable[[str], None],
) -> str:
    backend = declared(manifest.backend.name)
    if backend.triton is None:
        others = ", ".join(one.name for one in BACKENDS.values() if one.triton)
        raise PlanforgeError(
            f"Triton has no backend for {backend.name}. Build with one of {others}."
        )
    if manifest.packing:
        raise PlanforgeError(
            "this engine takes packed inputs, which only `planforge.load` makes, so Triton cannot "
            "run it. Build it with release.interface=plain."
        )
    own, is_plan = _read_settings(settings), backend.dialect.compiles
    if is_plan:
        _check_plugins(release, manifest)
    signature = tensors.engine_signature(release, manifest)
    size = _batch_size(own, *tensors.batch_limits(signature, manifest.profiles), note)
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
    config = json_format.ParseDict(content, model_config().ModelConfig())
    config.MergeFrom(own)
    _place_instances(config, manifest, _loadable(manifest, size, note) if is_plan else [])
    return str(text_format.MessageToString(config, use_short_repeated_primitives=True))


def _read_settings(path: Path | None) -> Any:
    own = model_config().ModelConfig()
    try:
        text_format.Parse(path.read_text(encoding="utf-8") if path else "", own)
    except (text_format.ParseError, UnicodeError) as error:
        raise PlanforgeError(f"{path} is not a Triton model config: {error} Mend it.") from None
    for field, _ in own.ListFields():
        if field.name in _FROM_THE_ENGINE:
            source = "--name" if field.name == "name" else "the engine"
            raise PlanforgeError(
                f"{path} sets `{field.name}`, which comes from {source}. Remove it."
            )
    return own


def _batch_size(own: Any, safe: int, most: int, note: Callable[[str], None]) -> int:
    size = int(own.max_batch_size) or safe
    if not most and (size or own.HasField("dynamic_batching")):
        raise PlanforgeError(
            "Triton cannot batch this engine: that takes one dynamic first dimension, shared by "
            "all inputs and outputs. Remove max_batch_size and dynamic_batching."
        )
    if not 0 <= size <= most:
        raise PlanforgeError(
            f"max_batch_size is {size}, but the engine's profiles take 1 to {most}. "
            "Lower it, or widen the profile and build again."
        )
    for preferred in own.dynamic_batching.preferred_batch_size:
        if not 0 < preferred <= size:
            raise PlanforgeError(f"preferred_batch_size has {preferred}. Use 1 to {size}.")
    if size > safe:
        note(f"Batches above {safe} fit only some of the profiles, and fail at the others' shapes.")
    return size


def _loadable(manifest: Manifest, size: int, note: Callable[[str], None]) -> list[str]:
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
        config.instance_group.add(count=1)
    for group in config.instance_group:
        if group.kind not in (kinds.KIND_AUTO, kind) or (group.gpus and not dialect.on_gpu):
            raise PlanforgeError(
                f"instance_group asks for another kind of device than {backend} was validated on. "
                f"Use {kinds.Kind.Name(kind)}, or build a target for that device."
            )
        group.kind = kind
        for wrong in set(group.profile) - set(allowed):
            fix = f"Use {', '.join(allowed)}." if allowed else "Only TensorRT plans have them."
            raise PlanforgeError(f"instance_group names profile {wrong!r}. {fix}")
        if not group.profile:
            group.profile.extend(allowed)

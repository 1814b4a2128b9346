"""Config files for a user's own model and data."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planforge.data.sample import has_batch_axis
from planforge.project.onboarding.size_ranges import Proposed
from planforge.shapes.dimensions import Slot
from planforge.shapes.signature import Signature


def quoted(text: str) -> str:
    """`text` as YAML that Hydra reads back unchanged."""
    return json.dumps(literal(text), ensure_ascii=False)


def literal(text: str, backslashes: int = 1) -> str:
    """Within JSON, a backslash is written twice."""
    return text.replace("${", "\\" * backslashes + "${")


def project_path(path: Path, project: Path) -> str:
    """Relative if a clone of the project's repository will have it too."""
    path, project = Path(os.path.abspath(path.parent.resolve() / path.name)), project.resolve()
    top = next((p for p in (project, *project.parents) if (p / ".git").exists()), project)
    return Path(os.path.relpath(path, project) if path.is_relative_to(top) else path).as_posix()


def settings_text(settings: Mapping[str, Any], indent: str = "") -> str:
    return "".join(
        f"{indent}{key}:\n{settings_text(value, indent + '  ')}"
        if isinstance(value, dict) and value
        else f"{indent}{key}: {literal(json.dumps(value, ensure_ascii=False), 2)}\n"
        for key, value in settings.items()
    )


def gate_config(checks: Mapping[str, Any]) -> str:
    return (
        "# The task, which also tells `predict` how to read the outputs.\n"
        + settings_text({"checks": dict(checks)})
        + "min_samples: 30  # the fewest distinct acceptance samples on which an engine below "
        "FP16 may ship\n"
    )


def model_config(signature: Signature, settings: Mapping[str, Any]) -> str:
    lines = [f"# takes   {spec!s}" for spec in signature.inputs]
    lines += [f"# returns {spec!s}" for spec in signature.outputs]
    return "\n".join((*(" ".join(line.splitlines()) for line in lines), settings_text(settings)))


def data_config(path: str, kind: str, signature: Signature | None, known: Mapping[str, Any]) -> str:
    """`kind` is what `listing.survey` found, and `known` what the model's own files say."""
    text = (
        "# Split by content into calibration, selection and acceptance sets.\n"
        f"path: {quoted(path)}\n"
    ) + settings_text(dict(sorted(known.items(), key=lambda item: item[0] == "classes")))
    if known.keys() & {"image", "tokenizer", "audio"}:
        return text
    images = [spec for spec in signature.inputs if len(spec.dims) == 4] if signature else []
    if images and kind in ("images", "table"):
        fixed = all(isinstance(dim, int) for dim in images[0].dims[1:])
        grey = 1 in (images[0].dims[1], images[0].dims[3])
        return text + (
            "# A guess, after ImageNet. Make it match how the model was trained.\n"
            "image:\n"
            f"  size: {'null' if fixed else '[224, 224]'}  # [height, width]; null takes the "
            "model's\n"
            "  fit: crop  # or stretch, or letterbox\n"
            f"  mean: {[0.0] if grey else [0.485, 0.456, 0.406]}\n"
            f"  std: {[1.0] if grey else [0.229, 0.224, 0.225]}\n"
        )
    if kind in ("text", "table") and signature is None:
        return text + "tokenizer:\n  repo: ${model.repo}\n  revision: ${model.revision}\n"
    if kind in ("text", "table"):
        return (
            text + "tokenizer:\n  path: null  # or a hub `repo` and `revision`\n  max_length: 128\n"
        )
    return text


def random_sizes(signature: Signature) -> dict[str, int]:
    batch = {spec.dims[0] for spec in signature.inputs if has_batch_axis(spec)}
    return {
        dim: 224 if len(spec.dims) == 4 else 32
        for spec in signature.inputs
        for dim in spec.dims
        if isinstance(dim, str) and dim not in batch
    }


def random_data_config(signature: Signature, known: Mapping[str, Any]) -> str:
    free = random_sizes(signature)
    sizes = json.dumps(
        dict.fromkeys(free, known["audio"]["rate"]) if "audio" in known else free,
        ensure_ascii=False,
    )
    return (
        "# Random inputs are good for a first try only: accuracy on them says little.\n"
        "# Replace these lines by `path: your/samples`.\n"
        f"format: random\nrandom:\n  sizes: {sizes}\n"
    ) + settings_text(known)


def profile_config(signature: Signature, ranges: Mapping[Slot, Proposed]) -> str:
    if not ranges:
        return "# The model's shapes are fixed, so there is nothing to choose.\nmain: {}\n"
    dims, values = {}, []
    for spec in signature.inputs:
        for axis, dim in enumerate(spec.dims):
            if isinstance(dim, str):
                low, best, high, why = ranges[Slot(spec.name, axis)]
                dims[dim] = f"    {quoted(dim)}: {{min: {low}, opt: {best}, max: {high}}}  # {why}"
        if own := [r for slot, r in ranges.items() if slot.is_value and slot.input == spec.name]:
            lows, bests, highs, _ = map(list, zip(*own, strict=True))
            values.append(f"    {quoted(spec.name)}: {{min: {lows}, opt: {bests}, max: {highs}}}")
    lines = [
        "# The engine takes every size from min to max, and is tuned for opt.",
        "# Add another top-level name for a further profile.",
        "main:",
    ]
    lines += ["  dims:", *dims.values()] if dims else []
    lines += ["  values:", *values] if values else []
    return "\n".join(lines) + "\n"

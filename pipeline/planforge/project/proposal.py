"""Config files for a user's own model and data."""

import json
from collections.abc import Mapping
from pathlib import Path

from planforge.data.sample import has_batch_axis
from planforge.project.size_ranges import Proposed
from planforge.shapes.dimensions import Slot
from planforge.shapes.signature import Signature


def quoted(text: str) -> str:
    """`text` as YAML that Hydra reads back unchanged."""
    return json.dumps(literal(text), ensure_ascii=False)


def literal(text: str) -> str:
    return text.replace("${", "\\${")


def project_path(path: Path, project: Path) -> str:
    path, project = path.absolute(), project.resolve()
    path = path.parent.resolve() / path.name
    return (path.relative_to(project) if path.is_relative_to(project) else path).as_posix()


def model_config(path: str, signature: Signature) -> str:
    lines = [f"# takes   {spec!s}" for spec in signature.inputs]
    lines += [f"# returns {spec!s}" for spec in signature.outputs]
    return "\n".join((*(" ".join(line.splitlines()) for line in lines), f"path: {quoted(path)}\n"))


def data_config(path: str, kind: str, signature: Signature | None, tokenizer: str | None) -> str:
    """`kind` is what `listing.survey` found, and `tokenizer` a file that lies beside the model."""
    text = (
        "# Split by content into calibration, selection and acceptance sets.\n"
        f"path: {quoted(path)}\n"
    )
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
        named = quoted(tokenizer) if tokenizer else "null"
        return (
            text
            + f"tokenizer:\n  path: {named}  # or a hub `repo` and `revision`\n  max_length: 128\n"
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


def random_data_config(signature: Signature) -> str:
    sizes = json.dumps(random_sizes(signature), ensure_ascii=False)
    return (
        "# Random inputs are good for a first try only: accuracy on them says little.\n"
        "# Replace these lines by `path: your/samples`.\n"
        f"format: random\nrandom:\n  sizes: {sizes}\n"
    )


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

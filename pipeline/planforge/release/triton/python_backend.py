"""A model for Triton's Python backend, which runs the release through the loader."""

import shutil
from pathlib import Path
from typing import Any

from planforge.processing.description import PROCESSING_FILE
from planforge.processing.predictor import no_rows, read_processing
from planforge.release.triton import batch_settings, tensors
from planforge.release.triton.config_file import Note, merged_text
from planforge.release.triton.own_settings import read_settings
from planforge.runtime import triton_models
from planforge.runtime.manifest import Manifest
from planforge.runtime.verify import verified_content
from planforge.shapes.signature import Signature, TensorSpec

# Triton would ignore the first, and expect another protocol under the others.
_NOT_FOR_PYTHON = (
    "optimization",
    "model_operations",
    "cc_model_filenames",
    "model_transaction_policy",
    "sequence_batching",
    "runtime",
    "batch_input",
    "batch_output",
)
_ANY_BATCH = 2**31 - 1


def config_text(
    release: Path, manifest: Manifest, name: str, settings: Path | None, raw: bool, note: Note
) -> str:
    own = read_settings(settings, _NOT_FOR_PYTHON)
    if raw:  # `predict` makes batches of its own
        signature, most = _raw_signature(release, manifest), _ANY_BATCH
        first = manifest.inputs[0].name
        usual = max(profile.shapes[first].max[0] for profile in manifest.profiles)
    else:
        signature = tensors.profiled_signature(manifest, {})
        usual = most = tensors.batch_limits(signature, manifest.profiles)[1]
    size = batch_settings.largest_batch(own, manifest.serving, usual, most)
    inputs = [tensors.describe(spec, size > 0, False) for spec in signature.inputs]
    for entry in inputs:
        # Reshaped to no dimensions, a request of no rows crashes the whole server.
        entry.pop("reshape", None)
        entry["optional"] = raw and entry["name"] == triton_models.TEXT_PAIR
        entry["allow_ragged_batch"] = size > 0 and entry["name"] in manifest.paddable_inputs
    content: dict[str, Any] = {
        "name": name,
        "backend": "python",
        "max_batch_size": size,
        "input": inputs,
        "output": [tensors.describe(spec, size > 0, False) for spec in signature.outputs],
    }
    if size > 1 and not own.schedules:
        if obstacle := batch_settings.obstacle(manifest, raw):
            note(batch_settings.unbatched(obstacle))
        else:
            content["dynamic_batching"] = batch_settings.dynamic_batching(manifest.serving)
    note(
        "It runs in Triton's Python backend. Install planforge's loader there, with the runtime "
        f"of {manifest.backend.name} {manifest.backend.versions['runtime']}."
    )
    return merged_text(content, own, manifest, [])


def write_version(release: Path, raw: bool, folder: Path) -> None:
    """With the whole release, as the loader checks every file's hash."""
    shutil.copytree(release, folder / triton_models.RELEASE_FOLDER, copy_function=shutil.copyfile)
    model = triton_models.RawModel if raw else triton_models.TensorModel
    source = f"from {model.__module__} import {model.__name__} as TritonPythonModel\n"
    (folder / "model.py").write_text(source)


def _raw_signature(release: Path, manifest: Manifest) -> Signature:
    files = verified_content(release, manifest, [PROCESSING_FILE])
    processing = read_processing(files, "Leave out --raw")
    if processing.preparation.text:
        names = [triton_models.TEXT, triton_models.TEXT_PAIR]
    else:
        names = ["audio" if processing.preparation.audio else "image"]
    outputs = (
        TensorSpec(
            name,
            "string" if array.dtype.kind == "U" else array.dtype.name,
            tuple(size or "varies" for size in array.shape),
        )
        for name, array in no_rows(processing, Signature(manifest.inputs, manifest.outputs)).items()
    )
    return Signature(tuple(TensorSpec(name, "string", ("items",)) for name in names), (*outputs,))

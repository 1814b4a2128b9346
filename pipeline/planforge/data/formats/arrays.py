"""Samples saved with NumPy."""

import contextlib
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from planforge.data.formats.npy_stream import ArrayStream
from planforge.data.sample import Row, Sample, has_batch_axis
from planforge.errors import PlanforgeError
from planforge.io.frames import Array, Arrays
from planforge.shapes.signature import Signature, TensorSpec, format_shape

_EXTRAS = {"label": ("label", "labels"), "group": ("group", "groups")}
# Also labels, unless there is a `label` or they hold more than a row of numbers for each sample.
_LIKELY_LABELS = ("y", "target", "targets", "class")


def read_file(path: Path, signature: Signature) -> Iterator[Sample]:
    """One array for each input, with the samples along the first axis."""
    with _open([path], signature) as streams:
        yield from _rows(streams, path.name, signature)


def read_folder(files: Sequence[Path], root: Path, signature: Signature) -> Iterator[Sample]:
    """Each file is a ready batch, unless it is alone or the files are named after the inputs."""
    if len(files) == 1:
        yield from read_file(files[0], signature)
        return
    folders: dict[Path, list[Path]] = {}
    stems = [file.stem for file in files if _is_npy(file)]
    as_one = len(set(stems)) == len(stems) and _are_named(files, signature)
    for file in files:
        folders.setdefault(root if as_one else file.parent, []).append(file)
    for folder, members in folders.items():
        if _are_named(members, signature):
            with _open(members, signature) as streams:
                yield from _rows(streams, folder.relative_to(root.parent).as_posix(), signature)
            continue
        for file in members:
            with _open([file], signature) as streams:
                arrays = {name: stream.whole() for name, stream in streams.items()}
            yield ready_batch(arrays, file.relative_to(root).as_posix(), signature)


def _are_named(files: Sequence[Path], signature: Signature) -> bool:
    """Whether there is a file for each input, or one beside its labels."""
    stems = {file.stem.lower() for file in files if _is_npy(file)}
    labels = stems & {*_EXTRAS["label"], *_LIKELY_LABELS}
    names = {spec.name.lower() for spec in signature.inputs}
    return names <= stems or (len(files) == 2 and len(labels) == len(stems - labels) == 1)


def ready_batch(arrays: Mapping[str, Array], origin: str, signature: Signature) -> Sample:
    """A batch as it is, or one row if the arrays lack the batch axis."""
    feed, extras, saved = _sort_out(arrays, origin, signature)
    batchable = [spec for spec in signature.inputs if has_batch_axis(spec)]
    batched = tuple(s.name for s in batchable if feed[s.name].ndim == len(s.dims) - 1)
    feed = {name: array[None] if name in batched else array for name, array in feed.items()}
    count = next((len(feed[s.name]) for s in batchable if feed[s.name].ndim), 1) or 1
    columns = {}
    for kind, array in extras.items():
        columns[kind] = array[None] if batched or not array.ndim else array
        if len(columns[kind]) != count:
            raise PlanforgeError(f"{origin} has {len(columns[kind])} {kind}s for {count} samples.")
    rows = tuple(
        _row(
            f"{origin}, sample {i}" if count > 1 else origin, {k: c[i] for k, c in columns.items()}
        )
        for i in range(count)
    )
    expected = {name: array[None] if batched else array for name, array in saved.items()}
    return Sample(feed, rows, batched, expected, array_names=tuple(arrays))


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


@contextlib.contextmanager
def _open(files: Sequence[Path], signature: Signature) -> Iterator[dict[str, ArrayStream]]:
    with contextlib.ExitStack() as stack:
        streams = {}
        for file in files:
            if _is_npy(file):
                streams[file.stem] = ArrayStream(stack.enter_context(file.open("rb")), file.name)
                continue
            try:
                archive = stack.enter_context(zipfile.ZipFile(file))
                for member in archive.namelist():
                    name = member.removesuffix(".npy")
                    stream = stack.enter_context(archive.open(member))
                    streams[name] = ArrayStream(stream, f"array {name!r} of {file.name}")
            except zipfile.BadZipFile:
                raise PlanforgeError(f"{file} is not a whole .npz file. Save it again.") from None
        yield streams


def _sort_out(
    arrays: Mapping[str, Any], origin: str, signature: Signature
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The inputs, the labels and groups, and the saved outputs. Other arrays are left alone."""
    names = [spec.name for spec in signature.inputs]
    saved = {
        spec.name: arrays[spec.name]
        for spec in signature.outputs
        if spec.name in arrays
        and (spec.name in names or not _holds_labels(spec, arrays[spec.name]))
    }
    others = {name.lower(): name for name in arrays if name not in (*names, *saved)}
    extras = {k: arrays[others.pop(n)] for k, ns in _EXTRAS.items() for n in ns if n in others}
    likely = [
        name
        for name in _LIKELY_LABELS
        if name in others
        and name not in map(str.lower, names)
        and len(arrays[others[name]].shape) < 3
    ]
    if likely and "label" not in extras and len(arrays) > 1:
        if len(likely) > 1:
            raise PlanforgeError(
                f"{origin}: the labels could be {' or '.join(likely)}. Call the right one `label`."
            )
        extras["label"] = arrays[others.pop(likely[0])]
    inputs = {}
    for name in names:
        if name in arrays or name.lower() in others:
            inputs[name] = arrays[name if name in arrays else others[name.lower()]]
        elif len(names) == len(others) == 1:  # as np.save and np.savez(file, array) name it
            inputs[name] = arrays[next(iter(others.values()))]
        else:
            raise PlanforgeError(
                f"{origin} has no array for input {name!r}. It holds {list(arrays)}; "
                f"the model takes {', '.join(map(str, signature.inputs))}."
            )
    if "label" in extras:
        _check_batch_first(inputs, extras["label"].shape[:1], origin, signature)
    return inputs, extras, saved


def _holds_labels(output: TensorSpec, array: Any) -> bool:
    """`y` is a usual name both for an output and for labels."""
    if output.name.lower() not in _LIKELY_LABELS or not output.dtype.startswith("float"):
        return False
    is_flat = len(array.shape) < 2 <= len(output.dims) and array.shape != output.dims[1:]
    return array.dtype.kind != "f" or (is_flat and isinstance(output.dims[-1], int))


def _check_batch_first(
    inputs: Mapping[str, Any], labels: tuple[int, ...], origin: str, signature: Signature
) -> None:
    """Gates pair the labels with the first axis."""
    spec = next(filter(has_batch_axis, signature.inputs), None)
    if spec is None or len(shape := inputs[spec.name].shape) != len(spec.dims) or len(shape) < 2:
        return
    first, second = ("batch" in str(dim).lower() for dim in spec.dims[:2])
    if not first and (second or shape[:1] != labels == shape[1:2]):
        raise PlanforgeError(
            f"{origin}: the labels seem to follow the second axis of input {spec.name!r}, which "
            f"has shape {format_shape(shape)}, as in a time-first model. Labels need the batch on "
            "the first axis. Remove them, so that the gates compare with FP32, or export the "
            "model batch-first."
        )


def _rows(
    streams: Mapping[str, ArrayStream], origin: str, signature: Signature
) -> Iterator[Sample]:
    inputs, extras, saved = _sort_out(streams, origin, signature)
    batched: list[str] = []
    shared: Arrays = {}
    for spec in signature.inputs:
        shape = inputs[spec.name].shape
        if len(shape) == len(spec.dims) and has_batch_axis(spec):
            batched.append(spec.name)
        elif len(shape) == len(spec.dims):  # one scalar or shape tensor for all the samples
            shared[spec.name] = inputs.pop(spec.name).whole()
        elif len(shape) != len(spec.dims) + 1:
            raise PlanforgeError(
                f"{origin}: array {spec.name!r} has shape {format_shape(shape)}, but the model "
                f"takes {format_shape(spec.dims)}. Put the samples along the first axis."
            )
    counts = {name: s.shape[0] if s.shape else 0 for name, s in (inputs | extras | saved).items()}
    if len(set(counts.values())) > 1:
        raise PlanforgeError(f"{origin}: the arrays hold different numbers of samples: {counts}.")
    for index in range(max(counts.values(), default=0)):
        feed = {name: stream.next_row() for name, stream in inputs.items()}
        feed = {name: array[None] if name in batched else array for name, array in feed.items()}
        row = _row(f"{origin}, sample {index}", {k: s.next_row() for k, s in extras.items()})
        outputs = {name: stream.next_row() for name, stream in saved.items()}
        expected = {name: array[None] if batched else array for name, array in outputs.items()}
        yield Sample(feed | shared, (row,), tuple(batched), expected, array_names=tuple(streams))


def _row(origin: str, extras: Mapping[str, Any]) -> Row:
    try:
        plain = {
            kind: (np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values).tolist()
            for kind, values in extras.items()
        }
    except UnicodeDecodeError:
        raise PlanforgeError(
            f"{origin} has a label or group whose bytes are not UTF-8. Save them as strings."
        ) from None
    return Row(origin, plain.get("label"), str(plain["group"]) if "group" in plain else None)

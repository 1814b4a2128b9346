"""Samples saved with NumPy."""

import contextlib
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from planforge.data.formats.npy_stream import ArrayStream
from planforge.data.sample import Row, Sample, has_batch_axis
from planforge.errors import PlanforgeError
from planforge.io.frames import Array, Arrays
from planforge.shapes.signature import Signature, format_shape

_EXTRAS = {"label": ("label", "labels"), "group": ("group", "groups")}


def read_file(path: Path, signature: Signature) -> Iterator[Sample]:
    """One array for each input, with the samples along the first axis."""
    with _open([path], signature) as streams:
        yield from _rows(streams, path.name, signature)


def read_folder(files: Sequence[Path], root: Path, signature: Signature) -> Iterator[Sample]:
    """Each file is a ready batch, unless it is alone or the files are named after the inputs."""
    if len(files) == 1:
        yield from read_file(files[0], signature)
        return
    if {spec.name for spec in signature.inputs} <= {f.stem for f in files if _is_npy(f)}:
        with _open(files, signature) as streams:
            yield from _rows(streams, root.name, signature)
        return
    for file in files:
        with _open([file], signature) as streams:
            arrays = {name: stream.whole() for name, stream in streams.items()}
        yield ready_batch(arrays, file.relative_to(root).as_posix(), signature)


def ready_batch(arrays: Mapping[str, Array], origin: str, signature: Signature) -> Sample:
    """A batch as it is, or one row if the arrays lack the batch axis."""
    feed, extras = _sort_out(arrays, origin, signature)
    saved = {spec.name: arrays[spec.name] for spec in signature.outputs if spec.name in arrays}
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
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs, and the labels and groups. Other arrays are left alone."""
    names = [spec.name for spec in signature.inputs]
    taken = (*names, *(spec.name for spec in signature.outputs))
    others = {name.lower(): name for name in arrays if name not in taken}
    extras = {k: arrays[others.pop(n)] for k, ns in _EXTRAS.items() for n in ns if n in others}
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
    return inputs, extras


def _rows(
    streams: Mapping[str, ArrayStream], origin: str, signature: Signature
) -> Iterator[Sample]:
    inputs, extras = _sort_out(streams, origin, signature)
    saved = {spec.name: streams[spec.name] for spec in signature.outputs if spec.name in streams}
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
    plain = {k: (v.astype(str) if v.dtype.kind == "S" else v).tolist() for k, v in extras.items()}
    return Row(origin, plain.get("label"), str(plain["group"]) if "group" in plain else None)

"""The prepare stage: the three sample sets, with their reference outputs."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from planforge import progress
from planforge.data import frozen_inputs
from planforge.data.batches import batching, layout_probing
from planforge.data.batches.layout import Layout, checked_mask, find_mask
from planforge.data.formats.readers import Reader
from planforge.data.sample import Sample
from planforge.data.sets import split
from planforge.data.sets.sample_file import SampleFile
from planforge.data.sets.sample_set import Preview, SampleSet, SetFacts
from planforge.data.settings import DataSettings
from planforge.errors import ConfigError, PlanforgeError
from planforge.graph.metadata import Export
from planforge.graph.reference import Reference
from planforge.io import digests, records
from planforge.locating import Locate
from planforge.processing.description import TOKENIZER_FILE
from planforge.shapes.profile import Profile, Range
from planforge.shapes.signature import Signature

PREPARATION_FOLDER, PREPARATION_FILE = "preparation", "preparation.json"


def prepare(
    settings: DataSettings,
    locate: Locate,
    export: Export,
    folder: Path,
    review: Callable[[Preview], None] = lambda preview: None,
) -> dict[str, SetFacts]:
    """`review` sees samples as early as there are any, and may stop the rest of the work."""
    signature, reference = export.facts().signature, Reference(export.runnable)
    spool = SampleFile(folder / "all.bin")
    reader = Reader(settings, locate, signature)
    named = _spool(reader, spool, export.facts().frozen_inputs)
    layout = checked_mask(find_mask(settings.mask, signature, next(iter(spool))), spool)

    def whole(samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in _at_fixed_batch(iter(samples), signature, layout):
            yield _with_reference(sample, reference, signature)

    # Before the split, which takes samples for copies if they differ only in their padding.
    if reference.exists:
        probes = list(itertools.islice(whole(spool), 4))
        layout = layout_probing.probe(layout, probes, signature, reference)
    else:
        layout = layout_probing.assume(layout, list(itertools.islice(spool, 16)), signature)
    keys, rows = zip(*((split.keys(s, layout), len(s.rows)) for s in spool), strict=True)
    sets = named or split.assign(keys, rows, settings.seed, settings.calibration_samples)
    if shared := split.overlap(keys, sets):
        first, second = (sample.origin for sample in spool.pick(shared))
        raise PlanforgeError(
            f"{first} and {second} are the same sample or share a group, but are in different sets "
            "of data.sets. Remove one, or the gates would be judged on data that was tuned on."
        )
    destinations = {name: SampleSet(folder / name) for name in sets}

    def sound(positions: Iterable[int]) -> Iterator[Sample]:
        return (_with_sound_reference(sample, layout) for sample in whole(spool.pick(positions)))

    def write(name: str) -> SampleFile:
        destinations[name].folder.mkdir()
        title, total = (
            f"computing FP32's outputs for the {name} set",
            sum(rows[p] for p in sets[name]),
        )
        destinations[name].samples.write(
            progress.track(sound(sets[name]), title, total, lambda s: len(s.rows))
        )
        return destinations[name].samples

    review(Preview(list(sound(sets["selection"][:2])), layout))
    selection = write("selection")
    class_outputs, probabilities = _class_outputs(selection), _probability_outputs(selection)
    review(Preview(selection, layout, class_outputs, is_whole=True))
    write("calibration")
    write("acceptance")
    spool.path.unlink()
    _keep_preparation(reader, folder / PREPARATION_FOLDER)
    facts, distinct = {}, split.distinct_rows(keys[p] for p in sets["acceptance"])
    for name, destination in destinations.items():
        count, sha256 = sum(rows[p] for p in sets[name]), digests.of_file(destination.samples.path)
        is_random = settings.format == "random"
        facts[name] = SetFacts(
            layout, count, sha256, is_random, class_outputs, distinct, probabilities
        )
        records.write(destination.facts_file, facts[name])
    return facts


def _keep_preparation(reader: Reader, folder: Path) -> None:
    """For the release, so that `predict` treats an item as the samples were treated."""
    if preparation := reader.preparation():
        records.write(folder / PREPARATION_FILE, preparation)
        if preparation.text:
            (folder / TOKENIZER_FILE).write_text(reader.tokenizer, encoding="utf-8")


def _spool(
    reader: Reader, spool: SampleFile, frozen: tuple[str, ...]
) -> dict[str, list[int]] | None:
    """Reads the user's files once. Returns the positions in each set, if the user named them."""
    paths: dict[str, str | None] = {**reader.settings.sample_paths()} or {"data.path": None}
    sets: dict[str, list[int]] = {}
    positions = itertools.count()

    def samples() -> Iterator[Sample]:
        for key, path in paths.items():
            members = sets[key.rpartition(".")[2]] = []
            for sample in frozen_inputs.refuse(reader.read(path), frozen):
                members.append(next(positions))
                yield sample
            if not members:
                raise ConfigError(
                    key, path, "it holds no samples.", "check the path and its files."
                )

    spool.write(progress.track(samples(), "reading the samples"))
    return sets if reader.settings.sets else None


def _with_reference(sample: Sample, reference: Reference, signature: Signature) -> Sample:
    if reference.exists or any(spec.name not in sample.expected for spec in signature.outputs):
        return replace(sample, expected=reference.run(sample.feed, sample.origin))
    saved = {spec.name: sample.expected[spec.name].astype(spec.dtype) for spec in signature.outputs}
    return replace(sample, expected=saved)


def _class_outputs(samples: Iterable[Sample]) -> tuple[str, ...]:
    """Labels may describe something else, such as the identities behind an embedding."""
    edges: dict[str, list[float]] = {}
    for sample in samples:
        for name, values in sample.expected.items():
            if values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind == "f":
                hits = (
                    row.label == v.argmax().item()
                    for row, v in zip(sample.rows, values, strict=False)
                )
                edges.setdefault(name, []).extend(hit - 1 / values.shape[1] for hit in hits)
    return tuple(name for name, over_chance in edges.items() if np.mean(over_chance) > 0.2)


def _probability_outputs(samples: Iterable[Sample]) -> tuple[str, ...]:
    """One item cannot tell: near a tie, two logits may well be 0.4 and 0.6."""
    inside: dict[str, bool] = {}
    for sample in samples:
        for name, values in sample.expected.items():
            if values.dtype.kind == "f" and inside.get(name, True):
                sums = (values.sum(axis) for axis in range(values.ndim))
                is_whole = any(np.allclose(total, 1, atol=0.02) for total in sums)
                inside[name] = is_whole and not (values < 0).any()
    return tuple(filter(inside.get, inside))


def _at_fixed_batch(
    samples: Iterator[Sample], signature: Signature, layout: Layout
) -> Iterator[Sample]:
    """A model with a fixed batch size cannot run single rows, so they are stacked here."""
    first = next(samples)
    samples = itertools.chain([first], samples)
    size = next((s.dims[0] for s in signature.inputs if s.name in first.batched), None)
    if not isinstance(size, int) or size == 1:
        return samples
    shapes = {}
    for spec in signature.inputs:
        low = tuple(0 if isinstance(dim, str) else dim for dim in spec.dims)
        high = tuple(1 << 62 if isinstance(dim, str) else dim for dim in spec.dims)
        shapes[spec.name] = Range(low, low, high)
    return batching.batches(samples, [Profile("of the model", shapes)], layout)


def _with_sound_reference(sample: Sample, layout: Layout) -> Sample:
    for name, values in sample.expected.items():
        if (
            values.dtype.kind == "f"
            and np.isnan(layout_probing.real_values(name, values, sample, layout)).any()
        ):
            raise PlanforgeError(
                f"bad reference data: the FP32 model itself gives NaN in output {name!r} for "
                f"{sample.origin}. Check that the sample is preprocessed as the model expects."
            )
    return sample

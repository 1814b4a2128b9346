"""The prepare stage: the three sample sets, with their reference outputs."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from planforge import digests, records
from planforge.data import batching, readers, split
from planforge.data.layout import Layout, find_mask, sequence_outputs
from planforge.data.sample import Sample
from planforge.data.sets import SampleSet, SetFacts
from planforge.data.settings import DataSettings
from planforge.data.store import SampleFile
from planforge.errors import ConfigError, PlanforgeError
from planforge.frames import Array
from planforge.graph.facts import Export
from planforge.graph.reference import Reference, ReferenceFailed
from planforge.locating import Locate
from planforge.shapes.profile import Profile, Range
from planforge.shapes.signature import Signature


def prepare(
    settings: DataSettings, locate: Locate, export: Export, folder: Path
) -> dict[str, SetFacts]:
    signature, reference = export.facts().signature, Reference(export.graph)
    spool = SampleFile(folder / "all.bin")
    spool.write(readers.read(settings, locate, signature))
    first = next(iter(spool), None)
    if first is None:
        raise ConfigError("data.path", settings.path, "it holds no samples.", "check the path.")
    layout = find_mask(settings.mask, signature, first)
    keys, rows = zip(*((split.keys(s, layout), len(s.rows)) for s in spool), strict=True)
    sets = split.assign(keys, rows, settings.seed, settings.calibration_samples)

    def whole(positions: Iterable[int]) -> Iterator[Sample]:
        for sample in _at_fixed_batch(spool.pick(positions), signature, layout):
            yield replace(sample, expected=reference.run(sample.feed, sample.origin))

    probes = list(itertools.islice(whole(itertools.chain(*sets.values())), 4))
    layout = _probe(layout, probes, signature, reference)
    facts = {}
    for name, positions in sets.items():
        destination = SampleSet(folder / name)
        destination.folder.mkdir()
        destination.samples.write(_with_sound_reference(s, layout) for s in whole(positions))
        facts[name] = SetFacts(
            layout,
            samples=sum(rows[position] for position in positions),
            sha256=digests.of_file(destination.samples.path),
            random=settings.format == "random",
            labelled=first.rows[0].label is not None,
        )
        records.write(destination.facts_file, facts[name])
    spool.path.unlink()
    return facts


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


def _probe(
    layout: Layout, probes: list[Sample], signature: Signature, reference: Reference
) -> Layout:
    """Tries whether stacking and padding leave a sample's outputs unchanged."""
    key = batching.stack_key(probes[0], layout)
    alike = [p for p in probes if p.batched and batching.stack_key(p, layout) == key] or probes[:1]
    dims = {spec.name: spec.dims for spec in signature.inputs}
    if not any(isinstance(dims[name][0], str) for name in alike[0].batched):
        alike = alike[:1]
    length = 0
    if layout.mask and isinstance(dims[layout.mask][1], str):
        length = max(probe.feed[layout.mask].shape[1] for probe in alike) + 1
    try:
        together = batching.with_expected(batching.stack(alike, layout, length=length), reference)
    except ReferenceFailed:
        together = None
    if layout.mask:
        runs = [*probes, together] if together else probes
        layout = replace(layout, sequence_outputs=sequence_outputs(signature, layout.mask, runs))
    if together is None or (len(alike) == 1 and alike[0].batched):
        return layout
    layout = replace(layout, composable=True)
    composed = batching.stack(alike, layout, length=length).expected

    def same(name: str, actual: Array) -> bool:
        if name not in composed or composed[name].shape != actual.shape or not actual.ndim:
            return False
        ours, theirs = (_real_values(name, a, together, layout) for a in (composed[name], actual))
        return bool(np.abs(ours - theirs).max(initial=0) <= 1e-4 * np.abs(theirs).max(initial=0))

    return replace(layout, composable=all(same(n, a) for n, a in together.expected.items()))


def _real_values(name: str, values: Array, sample: Sample, layout: Layout) -> Array:
    if layout.mask and name in layout.sequence_outputs:
        values = values[sample.feed[layout.mask] != 0]
    return np.nan_to_num(values.astype(np.float64), nan=np.nan, posinf=0, neginf=0)


def _with_sound_reference(sample: Sample, layout: Layout) -> Sample:
    for name, values in sample.expected.items():
        if values.dtype.kind == "f" and np.isnan(_real_values(name, values, sample, layout)).any():
            raise PlanforgeError(
                f"bad reference data: the FP32 model itself gives NaN in output {name!r} for "
                f"{sample.origin}. Check that the sample is preprocessed as the model expects."
            )
    return sample

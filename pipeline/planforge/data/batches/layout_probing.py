"""Finding out how a model treats batches and padding, by trying."""

from dataclasses import replace

import numpy as np

from planforge.data.batches import batching, padding_trials
from planforge.data.batches.layout import Layout, checked_mask, sequence_outputs
from planforge.data.sample import Sample
from planforge.graph.reference import Reference, ReferenceFailed
from planforge.io.frames import Array
from planforge.shapes.signature import Signature


def probe(
    layout: Layout, probes: list[Sample], signature: Signature, reference: Reference
) -> Layout:
    """Tries whether stacking and padding leave a sample's outputs unchanged."""
    layout = checked_mask(layout, probes)
    if layout.mask and padding_trials.is_inverted(layout, probes, reference):
        layout = layout.without_mask("the model ignores the positions where it is 1")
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
        shaped = sequence_outputs(signature, layout.mask, runs)
        padded = padding_trials.padded_outputs(layout, shaped, probes, reference)
        layout = replace(layout, sequence_outputs=padded)
    if together is None or (len(alike) == 1 and alike[0].batched):
        return layout
    layout = replace(layout, composable=True)
    composed = batching.stack(alike, layout, length=length).expected

    def same(name: str, actual: Array) -> bool:
        if name not in composed or composed[name].shape != actual.shape or not actual.ndim:
            return False
        ours, theirs = (real_values(name, a, together, layout) for a in (composed[name], actual))
        return bool(np.abs(ours - theirs).max(initial=0) <= 1e-4 * np.abs(theirs).max(initial=0))

    outputs = together.expected
    return replace(
        layout,
        composable=all(same(name, array) for name, array in outputs.items()),
        may_read_padding=bool(layout.mask) and any(a.dtype.kind in "biu" for a in outputs.values()),
    )


def real_values(name: str, values: Array, sample: Sample, layout: Layout) -> Array:
    if layout.mask and name in layout.sequence_outputs:
        values = values[sample.feed[layout.mask] != 0]
    return np.nan_to_num(values.astype(np.float64), nan=np.nan, posinf=0, neginf=0)


def assume(layout: Layout, samples: list[Sample], signature: Signature) -> Layout:
    """Saved outputs cannot be probed. If rows do interact, the gates fail, which is safe."""
    layout = checked_mask(layout, samples)
    saved = all(len(s.expected) == len(signature.outputs) for s in samples)
    if layout.mask and saved and _zeros_look_like_padding(layout, samples):
        layout = replace(layout, sequence_outputs=sequence_outputs(signature, layout.mask, samples))
    return replace(layout, composable=True)


def _zeros_look_like_padding(layout: Layout, samples: list[Sample]) -> bool:
    """No row is all padding, so a row without zeros tells. So does one filler under all zeros."""
    masks = [sample.feed[str(layout.mask)] != 0 for sample in samples]
    if any(mask.all(axis=1).any() for mask in masks):
        return True

    def kinds(name: str, real: bool) -> int:
        parts = [s.feed[name][mask == real] for s, mask in zip(samples, masks, strict=True)]
        return len(np.unique(np.concatenate([part.ravel() for part in parts])))

    return any(kinds(name, False) == 1 < kinds(name, True) for name in layout.padded)

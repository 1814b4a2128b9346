"""Where the padding is in a model's inputs and outputs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from planforge.data.sample import Sample
from planforge.errors import ConfigError, choices
from planforge.io.frames import Array, Arrays
from planforge.shapes.signature import Signature

USUAL_MASKS = ("attention_mask", "input_mask")


@dataclass(frozen=True)
class Layout:
    mask: str | None = None  # a [batch, sequence] input that is 0 on padding
    padded: tuple[str, ...] = ()  # the inputs whose second axis is that sequence
    sequence_outputs: tuple[str, ...] = ()  # the outputs that hold padding where the mask is 0
    # Stacking and padding leave a sample's outputs as they are, so stored ones serve any batch.
    composable: bool = False
    # An output is a label or a count, which hides on most samples that padding changes it.
    may_read_padding: bool = False
    named: bool = False  # the user named the mask

    def real_part(self, output: str, values: Array, feed: Arrays, row: int) -> Array:
        """One row of an output, without its padding."""
        if self.mask and output in self.sequence_outputs:
            return np.asarray(values[row][feed[self.mask][row] != 0])
        return np.asarray(values[row])

    def without_mask(self, why: str) -> "Layout":
        """For a mask of another convention, which is then an input like any other."""
        if self.named:
            problem = f"it must be 1 on tokens and 0 on padding, but {why}."
            raise ConfigError("data.mask", self.mask, problem, "set data.mask to null.")
        return Layout()


def find_mask(wanted: str | None, signature: Signature, sample: Sample) -> Layout:
    candidates = [spec.name for spec in signature.inputs if len(spec.dims) == 2]
    named = wanted != "auto"
    if not named:
        usual = (name for name in candidates if name.lower() in USUAL_MASKS)
        wanted = next(usual, None)
    if wanted is None:
        return Layout()
    if wanted not in candidates:
        problem = "the model has no such input of shape [batch, sequence]."
        raise ConfigError("data.mask", wanted, problem, choices(wanted, [*candidates, "null"]))
    sequence = next(spec.dims[1] for spec in signature.inputs if spec.name == wanted)
    padded = (
        spec.name
        for spec in signature.inputs
        if sample.feed[spec.name].shape[:2] == sample.feed[wanted].shape
        and (spec.dims[1] == sequence or spec.dims[1] == f"{spec.name}_dim1")
    )
    return checked_mask(Layout(wanted, tuple(padded), named=named), [sample])


def checked_mask(layout: Layout, samples: Iterable[Sample]) -> Layout:
    """`layout`, less what these samples contradict."""
    for sample in samples if layout.mask else ():
        mask = sample.feed[str(layout.mask)]
        if (mask < 0).any():  # an additive mask
            return layout.without_mask(f"it is negative in {sample.origin}")
        if mask.size and not mask.any():  # an additive or inverted mask, without padding
            return layout.without_mask(f"it is all 0 in {sample.origin}")
        # A decoder's tokens are as long as its mask only while its cache is empty.
        padded = (name for name in layout.padded if sample.feed[name].shape[:2] == mask.shape)
        layout = replace(layout, padded=tuple(padded))
    return layout


def sequence_outputs(signature: Signature, mask: str, runs: list[Sample]) -> tuple[str, ...]:
    """The outputs that followed the mask's shape in every run."""
    # Zeros between the ones are no padding, but gaps that a model may be there to fill.
    starts = (np.diff((run.feed[mask] != 0).astype(int), prepend=0) > 0 for run in runs)
    if any(start.sum(axis=1).max(initial=0) > 1 for start in starts):
        return ()
    fixed = isinstance(next(s.dims[1] for s in signature.inputs if s.name == mask), int)
    lengths = {run.feed[mask].shape[1] for run in runs}
    return tuple(
        spec.name
        for spec in signature.outputs
        if all(run.expected[spec.name].shape[:2] == run.feed[mask].shape for run in runs)
        # At one length, [batch, classes] could match by chance. Comparing all of it is safe.
        and (len(lengths) > 1 or (fixed and runs[0].expected[spec.name].ndim > 2))
    )

"""Where the padding is in a model's inputs and outputs."""

from dataclasses import dataclass

import numpy as np

from planforge.data.sample import Sample
from planforge.errors import ConfigError, choices
from planforge.io.frames import Array, Arrays
from planforge.shapes.signature import Signature


@dataclass(frozen=True)
class Layout:
    mask: str | None = None  # a [batch, sequence] input that is 0 on padding
    padded: tuple[str, ...] = ()  # the inputs whose second axis is that sequence
    sequence_outputs: tuple[str, ...] = ()  # the outputs whose second axis is
    # Stacking and padding leave a sample's outputs as they are, so stored ones serve any batch.
    composable: bool = False

    def real_part(self, output: str, values: Array, feed: Arrays, row: int) -> Array:
        """One row of an output, without its padding."""
        if self.mask and output in self.sequence_outputs:
            return np.asarray(values[row][feed[self.mask][row] != 0])
        return np.asarray(values[row])


def find_mask(wanted: str | None, signature: Signature, sample: Sample) -> Layout:
    candidates = [spec.name for spec in signature.inputs if len(spec.dims) == 2]
    if wanted == "auto":
        named = [name for name in candidates if name.lower() in ("attention_mask", "input_mask")]
        wanted = named[0] if named else None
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
    return Layout(wanted, tuple(padded))


def sequence_outputs(signature: Signature, mask: str, runs: list[Sample]) -> tuple[str, ...]:
    """The outputs that followed the mask's shape in every run."""
    fixed = isinstance(next(s.dims[1] for s in signature.inputs if s.name == mask), int)
    lengths = {run.feed[mask].shape[1] for run in runs}
    return tuple(
        spec.name
        for spec in signature.outputs
        if all(run.expected[spec.name].shape[:2] == run.feed[mask].shape for run in runs)
        # At one length, [batch, classes] could match by chance. Comparing all of it is safe.
        and (len(lengths) > 1 or (fixed and runs[0].expected[spec.name].ndim > 2))
    )

"""The two inputs and the output that a packed engine has beside the model's own."""

from dataclasses import dataclass, replace

from planforge.shapes.profile import CORNERS, Profile, Range
from planforge.shapes.signature import Signature, TensorSpec

KNOB = "pack_tokens"
# int32 [plane, row, slot]. A row is as long as the padded sequences.
SLOTS = "packed_slots"
# What the planes say of the token in a slot: its index in the flattened batch, its position, its
# sequence, and its sequence again if others may attend to it. Empty slots are sequence -1.
PLANES = TOKEN, POSITION, SEQUENCE, KEY = range(4)
# int32 [batch, sequence]: each token's index in the flattened rows.
PLACES = "packed_places"
ROWS = "packed_rows"  # the name of a dimension
# Sums of hidden states. If none is NaN, no text's NaN has passed to another.
PROBE = TensorSpec("packed_probe", "float32", ("packed_probe_size",))


@dataclass(frozen=True)
class Packing:
    mask: str  # a [batch, sequence] input that is 1 on tokens and 0 on padding
    inputs: tuple[str, ...]  # those that start with [batch, sequence], the mask among them
    outputs: tuple[str, ...]  # likewise
    kept: tuple[int, ...] = ()  # positions that the head reads even where they are padding
    extendable: bool = False  # more padding on the right changes no result
    takes_empty: bool = False  # a row without tokens comes out right if its mask is left as it is
    one_length: bool = False  # every batch is padded to its profile's longest
    needs_first: bool = False  # position 0 must be a token: as padding, a window may show it none
    has_probe: bool = False  # the engine returns `PROBE`

    def signature(self, model: Signature) -> Signature:
        dims = next(spec.dims for spec in model.inputs if spec.name == self.mask)
        slots = TensorSpec(SLOTS, "int32", (len(PLANES), ROWS, dims[1]))
        inputs = (*model.inputs, slots, TensorSpec(PLACES, "int32", dims))
        return replace(model, inputs=inputs, outputs=model.outputs + (PROBE,) * self.has_probe)

    def longest(self, model: Profile) -> int:
        return min(model.shapes[name].max[1] for name in self.inputs)

    def profile(self, model: Profile) -> Profile:
        """A batch without padding needs a row for each sequence. Half as many is typical."""
        shapes = dict(model.shapes)
        for name in self.inputs if self.one_length else ():
            corners = (shapes[name].corner(corner) for corner in CORNERS)
            shapes[name] = Range(*((c[0], self.longest(model), *c[2:]) for c in corners))
        mask, planes = shapes[self.mask], len(PLANES)
        slots = Range(
            (planes, min(mask.min[0], 1), mask.min[1]),
            (planes, -(-mask.opt[0] // 2), mask.opt[1]),
            (planes, *mask.max),
        )
        return replace(model, shapes=shapes | {SLOTS: slots, PLACES: mask})

"""The inputs that an engine with `narrow_inputs` takes as FP16."""

from dataclasses import replace

import numpy as np

from planforge.errors import PlanforgeError
from planforge.io.frames import Array
from planforge.shapes.signature import Signature, TensorSpec

KNOB = "narrow_inputs"


class NarrowedInput(TensorSpec):
    """It takes what the model's FP32 input takes, and rounds that."""

    def convert(self, array: Array) -> Array:
        if array.dtype == np.float16:
            return array
        try:
            with np.errstate(over="raise"):
                return TensorSpec(self.name, "float32", None).convert(array).astype(np.float16)
        except FloatingPointError:
            raise PlanforgeError(
                f"input {self.name!r} has a value beyond 65504, but this engine takes it as FP16. "
                f"Scale it, or build with space.knobs.{KNOB}=off."
            ) from None


def narrowed(model: Signature) -> tuple[str, ...]:
    """Loaders rely on this rule. One number for each row is too little to be worth rounding."""
    return tuple(s.name for s in model.inputs if s.dtype == "float32" and len(s.dims) > 1)


def as_narrowed(model: Signature) -> Signature:
    names = narrowed(model)
    inputs = (
        NarrowedInput(s.name, "float16", s.shape) if s.name in names else s for s in model.inputs
    )
    return replace(model, inputs=tuple(inputs))

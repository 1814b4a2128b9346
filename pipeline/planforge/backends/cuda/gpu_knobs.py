"""The knobs that every GPU backend has."""

from planforge.routes.knob import FIRST_GUESS, ON_OFF, Knob, choice

CUDA_GRAPH = Knob(
    "cuda_graph",
    "runtime",
    "off",
    ON_OFF,
    "Replay each input shape as a CUDA graph.",
    # A replay would draw the same noise again.
    ruled_out_by=("control_flow", "data_dependent_shapes", "shape_tensor_inputs", "random"),
    offer=FIRST_GUESS,
)
TF32 = choice("tf32", "on off", "Let FP32 products use TF32 tensor cores.")

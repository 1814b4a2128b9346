"""The knobs for the graph rewrites, by the runtimes that they can help."""

from planforge.routes.knob import ON_OFF, Knob


def _switch(name: str, trait: str, text: str) -> Knob:
    return Knob(name, "graph", "off", ON_OFF, text, needs=(trait,))


_EVERYWHERE = (
    _switch(
        "static_shapes",
        "fixed_dims",
        "Write the sizes that every profile fixes into the graph.",
    ),
    _switch(
        "one_token",
        "token_head",
        "After the last attention, compute only the token that the head reads.",
    ),
    _switch(
        "lean_masks", "bloated_masks", "Drop attention masks of zeros, and others' repeated rows."
    ),
    _switch("fold_invariants", "invariants", "Work out once what is the same for every sample."),
    _switch("patch_matmul", "patch_embedding", "Embed an image's patches by a matrix product."),
)
FOR_TENSORRT = (
    *_EVERYWHERE,
    _switch(
        "gelu_approximation",
        "spelt_out_gelu",
        "Replace GELU by its tanh approximation, which fuses.",
    ),
)
FOR_ONNX_RUNTIME = (
    *_EVERYWHERE,
    _switch("fused_gelu", "spelt_out_gelu", "Rewrite GELU as PyTorch exports it into one node."),
    Knob(
        "fused_attention",
        "graph",
        "off",
        (*ON_OFF, "packed"),
        "Rewrite spelt-out attention into one node. `packed` takes in its three projections too.",
        needs=("attention",),
    ),
    _switch("transformer_fusions", "attention", "Apply the fusions of onnxruntime.transformers."),
)
LEAN_CONVS = _switch(
    "lean_convs", "conv", "Pool before ReLU, take means by pooling, and make reshapes constant."
)

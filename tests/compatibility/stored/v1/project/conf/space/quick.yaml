# The knobs that most often pay. A list is searched and a single value is fixed.
# Knobs that cannot matter for the model, or that the runtime lacks, are left out.
# The precision and its own knobs come from conf/precision. `planforge knobs` lists them all.
backends:
  tensorrt:
    one_token: {values: [off, on], first: on}
    gelu_approximation: {values: [off, on], first: on}
    lean_masks: {values: [off, on], first: on}
    patch_matmul: {values: [off, on], first: on}
    fold_invariants: {values: [off, on], first: on}
    cuda_graph: {values: [off, on], first: on}
    optimization_level: [3, 4]
    aux_streams: [auto, 0]
    tiling: [none, fast]
  tensorrt_rtx:
    one_token: {values: [off, on], first: on}
    gelu_approximation: [off, on]
    lean_masks: {values: [off, on], first: on}
    patch_matmul: {values: [off, on], first: on}
    fold_invariants: {values: [off, on], first: on}
    cuda_graph: {values: [off, on], first: on}
  ort_cuda:
    one_token: {values: [off, on], first: on}
    fused_gelu: {values: [off, on], first: on}
    cuda_graph: {values: [off, on], first: on}
    static_shapes: {values: [off, on], first: on}
    fused_attention: {values: [off, on, packed], first: packed}
    transformer_fusions: {values: [off, on], first: on}
    lean_masks: {values: [off, on], first: on}
    patch_matmul: {values: [off, on], first: on}
    fold_invariants: {values: [off, on], first: on}
    lean_convs: {values: [off, on], first: on}
    nhwc: {values: [off, on], first: on}
    fuse_conv_bias: {values: [off, on], first: on}
    conv1d_pad_to_nc1d: [off, on]
    gelu_approximation: [off, on]
  ort_cpu:
    one_token: {values: [off, on], first: on}
    fused_gelu: {values: [off, on], first: on}
    static_shapes: [off, on]
    fused_attention: [off, on]
    gelu_approximation: [off, on]
    skip_layer_norm_fusion: {values: [on, off], first: off}
    dynamic_blocks: [off, on]
knobs: {}  # your own, on top of the above

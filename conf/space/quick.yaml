# The knobs that most often pay. A list is searched and a single value is fixed.
# Knobs that cannot matter for the model, or that the runtime lacks, are left out.
backends:
  tensorrt:
    cuda_graph: {values: [off, on], first: on}
    optimization_level: [3, 4]
    aux_streams: [auto, 0]
    tiling: [none, fast]
  tensorrt_rtx:
    cuda_graph: {values: [off, on], first: on}
  ort_cuda:
    cuda_graph: {values: [off, on], first: on}
    nhwc: {values: [off, on], first: on}
    fuse_conv_bias: [off, on]
    conv_algo_search: [exhaustive, heuristic]
    conv1d_pad_to_nc1d: [off, on]
    gelu_approximation: [off, on]
  ort_cpu:
    graph_optimization: [all, extended]
    gelu_approximation: [off, on]
    dynamic_blocks: [off, on]
    flush_denormals: [off, on]
knobs: {}  # your own, on top of the above

# Every knob that can change speed. Give it a budget of 50 trials or more.
defaults:
  - quick
  - _self_
backends:
  tensorrt:
    static_shapes: [off, on]
    optimization_level: [3, 2, 4, 5]
    aux_streams: [auto, 0, 1, 2]
    tiling: [none, fast, moderate, full]
    workspace_mb: [all, 1024]
    sparsity: [off, on]
    edge_mask_convolutions: [on, off]
    jit_convolutions: [on, off]
  tensorrt_rtx:
    static_shapes: [off, on]
    specialization: [eager, none]
    workspace_mb: [all, 1024]
  ort_cuda:
    graph_optimization: [all, extended, basic]
    conv_algo_search: [exhaustive, heuristic]
    conv_max_workspace: [on, off]
    attention:
      values: [auto, flash, efficient, cudnn_flash, trt_fused, math]
      when: {fused_attention: [on, packed]}
    arena_strategy: [power_of_two, as_requested]
    memory_pattern: [on, off]
  ort_cpu:
    fused_attention: [off, on, packed]
    lean_masks: [off, on]
    patch_matmul: [off, on]
    fold_invariants: [off, on]
    transformer_fusions: [off, on]
    graph_optimization: [all, extended, basic]
    parallel_nodes: [off, on]
    spinning: [on, off]
    flush_denormals: [off, on]
    memory_pattern: [on, off]
    prepacking: [on, off]

# Copy to conf/space/ of the default example, with backend=ort_cuda and fixed shapes.
# Graph knobs come first, so that a full search writes each graph once.
knobs:
  fp16_rung: 0
  static_shapes: {values: [off, on], first: on}
  fused_attention: {values: [off, on], first: on}
  transformer_fusions: [off, on]
  graph_optimization: [all, basic]
  gelu_approximation: [off, on]
  tf32: {values: [on, off], when: {precision: fp32}}
  cuda_graph: {values: [off, on], first: on}

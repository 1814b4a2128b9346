# A winner saved by `planforge save`. Build it with tune.search=replay and tune.from.
format_version: 1
backend: ort_cpu
engine: bab5290cf94f774b4f202ed4fda8f00b152af47f1710542e24e052c55c3d920b
route:
  precision: fp16
  fp16_rung: '0'
  one_token: 'on'
  fused_gelu: 'on'
  gelu_approximation: 'off'
  dynamic_blocks: 'off'
kept_high:
  summed_node: fp32

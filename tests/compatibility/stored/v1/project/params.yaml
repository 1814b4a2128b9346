format_version: 1

# Overrides of conf/, which is what `dvc exp run -S` edits. null leaves a setting as conf/ has it.
model:
data:
profile:
precision:
backend:
space:
gate:
tune:
  search:
  from:
  budget:
    trials: 4
    seconds:

# Any other key, as in `-S ++set.backend.device=1`.
  timing:
    seconds: 0.01
    warmup_seconds: 0
set:
  precision:
    pin:
      fp32:
      - summed_node
  space:
    knobs:
      one_token: on
      fused_gelu: on

# An export is a model with its data. A target is one release, built from an export.
# Both take the same overrides as above, as in `edge: {export: main, precision: fp16}`.
exports:
  main: {}
targets:
  main: {export: main}

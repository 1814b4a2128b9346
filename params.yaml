format_version: 1

# Overrides of conf/, which is what `dvc exp run -S` edits. null leaves a setting as conf/ has it.
model: null
data: null
profile: null
precision: null
backend: null
space: null
gate: null
tune:
  search: null
  from: null
  budget:
    trials: null
    seconds: null

# Any other key, as in `-S ++set.backend.device=1`.
set: {}

# An export is a model with its data. A target is one release, built from an export.
# Both take the same overrides as above, as in `edge: {export: main, precision: fp16}`.
exports:
  main: {}
targets:
  main: {export: main}

# The knobs that most often pay. `planforge knobs` shows which they are, and lists the others.
# Those that cannot matter for the model, or that the runtime lacks, are left out.
base: quick
# Your changes. A list is searched, a single value is fixed, and null leaves a knob out.
knobs: {}

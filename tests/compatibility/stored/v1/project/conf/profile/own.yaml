# The engine takes every size from min to max, and is tuned for opt.
# Add another top-level name for a further profile.
main:
  dims:
    "N": {min: 1, opt: 8, max: 32}  # a guess: set your batch sizes

# The engine takes every size from min to max, and is tuned for opt.
main:
  dims:
    batch_size: {min: 1, opt: 8, max: 32}
    sequence_length: {min: 2, opt: 24, max: 128}

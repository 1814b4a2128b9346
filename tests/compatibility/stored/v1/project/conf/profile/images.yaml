main:
  dims:
    batch: {min: 1, opt: 8, max: 32}

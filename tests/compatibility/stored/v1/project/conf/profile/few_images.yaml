main:
  dims:
    batch: {min: 1, opt: 1, max: 4}

main:
  dims:
    batch: {min: 1, opt: 8, max: 32}
    sequence: {min: 3, opt: 48, max: 128}

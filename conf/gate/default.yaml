# What no check covers gets the default check. To set your own limits:
#   checks:
#     cosine: {limit: 1e-4}
#     boxes: {metric: lInf, output: boxes, limit: 0.5}
checks: {}
min_samples: 30  # the fewest distinct acceptance samples on which an engine below FP16 may ship
